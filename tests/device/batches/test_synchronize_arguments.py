"""`synchronize` ignores no argument."""

import collections
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from devsafe import DeviceResolutionError, move_async, synchronize

# Each makes an argument from the card that is busy and from the download that it has not finished.
ARGUMENTS = {
    "names": lambda card, late: ["cpu", str(card)],
    "indices": lambda card, late: (card.index,),
    "range": lambda card, late: range(card.index + 1),
    "generator": lambda card, late: (name for name in [str(card)]),
    "deque": lambda card, late: collections.deque([[card]]),
    "device map": lambda card, late: {"layer": card.index},
    "keys": lambda card, late: {str(card): "8GiB"}.keys(),
    "index beside a tensor": lambda card, late: [torch.ones(1, device="cuda:0"), card.index],
    "name beside a tensor": lambda card, late: {"x": torch.ones(1, device="cuda:0"), "device": str(card)},
    "stream": lambda card, late: torch.cuda.current_stream(card),
    "events": lambda card, late: [torch.cuda.current_stream(card).record_event()],
    "host tensor": lambda card, late: late,
    "host tensor in a batch": lambda card, late: {"x": torch.ones(1, device="cuda:0"), "late": late},
    "array in a batch": lambda card, late: {"x": torch.ones(1, device="cuda:0"), "array": np.ones(1)},
    "module on the host": lambda card, late: torch.nn.Linear(1, 1),
    "no sign of a card": lambda card, late: SimpleNamespace(prompt="gpu"),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_download_is_complete(name, stall):
    card = torch.device("cuda", torch.cuda.device_count() - 1)
    x = torch.rand(1000).to(card)
    stall(card)
    late = x.to("cpu", non_blocking=True)
    synchronize(ARGUMENTS[name](card, late))
    assert torch.cuda.current_stream(card).query()
    assert late.clone().equal(x.cpu())


@pytest.mark.usefixtures("two_cards")
def test_a_tensor_on_one_card_does_not_wait_for_another(stall):
    other = torch.ones(1, device="cuda:0")
    x = torch.ones(1, device="cuda:1")
    x.to("cpu", non_blocking=True)
    stall(1)
    late = x.to("cpu", non_blocking=True)
    synchronize(other, "cuda:0")
    assert not torch.cuda.current_stream(1).query()
    synchronize(x)
    assert late.item() == 1


def test_a_name_is_checked():
    with pytest.raises(DeviceResolutionError, match="cuda:99"):
        synchronize("cuda:0", "cuda:99")


def test_an_event_that_was_never_recorded_needs_no_wait():
    event = torch.cuda.Event()
    synchronize(event)
    assert event.query()


@pytest.mark.usefixtures("two_cards")
@pytest.mark.parametrize("name", ["download", "upload", "event", "events"])
def test_a_new_thread_waits_for_an_event_on_its_own_card(name, monkeypatch):
    """vllm#37449: with card 0 current, the wait makes a context there."""
    event = torch.cuda.current_stream(1).record_event()
    wait = {
        "download": move_async(torch.ones(4, device="cuda:1"), "cpu").wait,
        "upload": move_async(torch.ones(4), "cuda:1").wait,
        "event": lambda: synchronize(event),
        "events": lambda: synchronize({"done": [event]}),
    }[name]
    plain, current = torch.cuda.Event.synchronize, set()

    def noting(event):
        current.add(torch.cuda.current_device())
        plain(event)

    monkeypatch.setattr(torch.cuda.Event, "synchronize", noting)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait).result()
    assert current == {1}
