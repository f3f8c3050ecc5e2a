"""devsafe's main paths, against values worked out on the host. They also run where there is no GPU."""

import contextlib
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import devsafe
from devsafe._tools.verify.checks import check, expect
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig
from devsafe._tools.verify.topics.ipc import swap_first_cards

State = dict[str, Tensor]

_subscribed: list[tuple[Any, State]] = []


def _state(step: int, device: torch.device | str = "cpu") -> State:
    """Values that tell the steps apart. Odd sizes of small dtypes come first, to test alignment."""
    state = {
        "flags": torch.arange(3) % 2 == step % 2,
        "half": torch.arange(3).half() + step,
        "matrix": torch.arange(300_000.0).view(500, 600) + step,
        "count": torch.tensor(step),
    }
    return {name: tensor.to(device) for name, tensor in state.items()}


def _expect_state(found: State, step: int, device: torch.device) -> None:
    devices = {name: tensor.device for name, tensor in found.items()}
    expect("the devices", devices, dict.fromkeys(_state(step), device))
    wrong = [name for name, tensor in _state(step).items() if not torch.equal(found[name].cpu(), tensor)]
    expect(f"the tensors that are wrong at step {step}", wrong, [])


@check(cards=0)
def resolve_device_gives_a_device_that_works(rig: Rig) -> None:
    """resolve_device gives a device that works."""
    with contextlib.ExitStack() as stack:
        if rig.count > 1:  # This is a child process, which has to say which of several GPUs is its own.
            stack.enter_context(rig.api.device(rig.count - 1))
        device = devsafe.resolve_device()
    expect("its type", device.type, rig.kind)
    expect("a tensor's device", torch.ones(1, device=device).device, device)


@check(cards=2)
def no_two_cards_share_an_identity(rig: Rig) -> str:
    """device_id never gives two GPUs one identity."""
    known = list(filter(None, (devsafe.device_id(rig.device(index)) for index in range(rig.count))))
    expect("different identities", len(set(known)), len(known))
    return f"{len(known)} of {rig.count} GPUs have one"


@check(cards=0)
def move_is_complete_on_return(rig: Rig) -> None:
    """move is complete on return, behind slow work, on the first GPU and on the last."""
    for index in {0, max(rig.count - 1, 0)}:
        for step in (1, 2, 3):
            batch = devsafe.move(_state(step), rig.device(index))
            _expect_state(batch, step, rig.device(index))
            rig.stall(index)
            _expect_state(devsafe.move(batch, "cpu"), step, torch.device("cpu"))


def _save_safetensors(state: State, path: Path) -> None:
    """safetensors' own writer needs NumPy, which devsafe does not install."""
    names = {torch.bool: "BOOL", torch.float16: "F16", torch.float32: "F32", torch.int64: "I64"}
    header, data = {}, b""
    # The format wants the widest dtypes first, so that every tensor is aligned.
    for key, tensor in sorted(state.items(), key=lambda item: -item[1].itemsize):
        offsets = [len(data), len(data) + tensor.nbytes]
        header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        data += bytes(tensor.view(-1).view(torch.uint8).tolist())
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@check(("model.safetensors", "model.pt"), cards=0)
def load_reads_onto_the_last_card(rig: Rig, name: str) -> None:
    """load puts a checkpoint on the device that was asked for."""
    device = rig.device(max(rig.count - 1, 0))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        if path.suffix == ".pt":
            torch.save(_state(1, rig.card), path)
        else:
            _save_safetensors(_state(1), path)
        _expect_state(devsafe.load(path, device), 1, device)


def _open(parcel: Any, step: int, device: torch.device, *where: torch.device) -> None:
    _expect_state(parcel.open(*where), step, device)


@check(("ipc", "host", "copy"), cards=0)
def share_reaches_another_process(rig: Rig, transport: str) -> str:
    """share carries a batch to another process, and leaves the sender's tensors intact."""
    batch = _state(1, rig.card)
    with peer() as other:
        rig.stall()
        try:
            parcel = devsafe.share(batch, transport=transport)
        except devsafe.SharedMemoryError:
            if transport != "ipc":
                raise
            parcel = devsafe.share(batch, transport="host")  # A refusal is right where handles fail.
        other.call(_open, parcel, 1, rig.card, rig.card)
    _expect_state(batch, 1, rig.card)
    return f"by {parcel.transport}"


@check(backends=("cuda",), cards=2)
def share_follows_the_physical_card(rig: Rig) -> None:
    """A parcel opens on the GPU that it came from, whatever that GPU's index is in the receiver."""
    with peer() as other:
        other.call(swap_first_cards, rig)
        parcel = devsafe.share(_state(1, rig.card))
        other.call(_open, parcel, 1, rig.device(1))


def _subscribe(rig: Rig, name: str) -> None:
    target = _state(0, rig.card)
    _subscribed.append((devsafe.WeightSubscriber(name, target), target))


def _pull(rig: Rig, step: int) -> None:
    subscriber, target = _subscribed[0]
    expect("the version pulled", subscriber.pull(timeout=30), step)
    _expect_state(target, step, rig.card)


@check(("host", "auto"), cards=0)
def weights_reach_another_process(rig: Rig, transport: str) -> str:
    """Each published version reaches a subscriber in another process."""
    source = _state(0, rig.card)
    with (
        warnings.catch_warnings(action="ignore", category=devsafe.StagingWarning),
        devsafe.WeightPublisher(source, transport=transport) as publisher,
        peer() as other,
    ):
        other.call(_subscribe, rig, publisher.name)
        for step in (1, 2, 3):
            fresh = _state(step, rig.card)
            rig.stall()
            for name, tensor in fresh.items():
                source[name].copy_(tensor)
            publisher.publish(step)
            other.call(_pull, rig, step)
        return f"by {publisher.transport}"
