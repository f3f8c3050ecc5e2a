import argparse
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devsafe
from tests.checkpoints import LAYOUTS, assert_same, trained, weights

MIB = 2**20
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def card_0_untouched():
    torch.empty(1, device="cuda:0")
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.max_memory_allocated(0)
    yield
    assert torch.cuda.max_memory_allocated(0) == before


@pytest.fixture
def little_room():
    """Leaves this process about 100 MiB more of card 0."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(0) + 100 * MIB) / total, 0)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0, 0)


@every_layout
@pytest.mark.parametrize("keys", [None, ["mask", "head.weight"]])
def test_every_layout_lands_on_the_resolved_card(tmp_path, layout, keys):
    loaded = devsafe.load(LAYOUTS[layout](tmp_path, weights()), keys=keys)
    assert_same(loaded, {key: weights()[key] for key in keys or weights()}, "cuda:0")


@every_layout
def test_a_bare_name_is_the_current_card(two_cards, card_0_untouched, tmp_path, layout):
    """huggingface/lerobot#4042."""
    torch.cuda.set_device(1)
    assert_same(devsafe.load(LAYOUTS[layout](tmp_path, weights()), "cuda"), weights(), "cuda:1")


def test_threads_load_onto_the_ranks_card(two_cards, card_0_untouched, tmp_path, monkeypatch):
    """huggingface/transformers#42851: a new thread's current card is 0."""
    monkeypatch.setenv("LOCAL_RANK", "1")
    path = LAYOUTS["index"](tmp_path, weights())
    with ThreadPoolExecutor(3) as pool:
        parts = pool.map(lambda key: devsafe.load(path, keys=[key]), weights())
    assert_same({key: part[key] for part in parts for key in part}, weights(), "cuda:1")


@pytest.mark.parametrize("keys", [None, ["model", "optimizer"]])
def test_a_training_state_ignores_the_card_it_was_saved_from(tmp_path, keys):
    """leggedrobotics/rsl_rl#233: floats and an integer counter, tagged with the sender's card."""
    model, optimizer = trained("cuda:0")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 3}
    torch.save(state, tmp_path / "last.pt")
    for target in ["cpu", *(f"cuda:{index}" for index in range(1, torch.cuda.device_count()))]:
        torch.cuda.reset_peak_memory_stats(0)
        before = torch.cuda.max_memory_allocated(0)
        loaded = devsafe.load(tmp_path / "last.pt", target, keys=keys)
        assert torch.cuda.max_memory_allocated(0) == before and torch.cuda.current_device() == 0
        assert_same(loaded["model"], state["model"], target)
        assert_same(loaded["optimizer"]["state"][0], state["optimizer"]["state"][0], target)
    loaded = devsafe.load(tmp_path / "last.pt", "cuda:0", keys=keys)["model"]
    assert loaded["0.weight"].is_cuda and loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()


@pytest.mark.parametrize("layout", ["index", "torch.save", "old torch.save"])
def test_too_big_for_the_card_leaves_nothing_allocated(little_room, tmp_path, layout):
    path = LAYOUTS[layout](tmp_path, {key: torch.ones(10 * MIB) for key in "abc"})
    before = torch.cuda.memory_allocated(0), torch.cuda.memory_reserved(0)
    with pytest.raises(
        devsafe.CheckpointError, match=r"too big for the memory of cuda:0.*120\.0 MiB"
    ) as caught:
        devsafe.load(path, "cuda:0")
    # The error is still alive here, as it is in a handler that retries.
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
    assert (torch.cuda.memory_allocated(0), torch.cuda.memory_reserved(0)) == before
    assert devsafe.load(path, "cuda:0", keys=["c"])["c"][-1] == 1


@pytest.mark.parametrize("layout", ["index", "pickled shards"])
def test_an_interrupted_load_leaves_nothing_allocated(tmp_path, layout):
    def interrupt(done, total):
        if torch.cuda.memory_allocated(0) > before:
            raise KeyboardInterrupt

    path, before = LAYOUTS[layout](tmp_path, weights()), torch.cuda.memory_allocated(0)
    with pytest.raises(KeyboardInterrupt) as caught:
        devsafe.load(path, "cuda:0", progress=interrupt)
    assert caught.traceback and torch.cuda.memory_allocated(0) <= before


def test_a_refused_object_after_the_tensors_leaves_nothing_allocated(tmp_path):
    torch.save({**weights(), "args": argparse.Namespace()}, tmp_path / "run.pt")
    before = torch.cuda.memory_allocated(0)
    with pytest.raises(devsafe.CheckpointError, match="Namespace") as caught:
        devsafe.load(tmp_path / "run.pt", "cuda:0")
    assert caught.value.__cause__ and torch.cuda.memory_allocated(0) <= before


def test_a_card_that_is_not_there(tmp_path):
    count = torch.cuda.device_count()
    with pytest.raises(devsafe.DeviceResolutionError, match=f"no cuda:{count}: this process sees {count}"):
        devsafe.load(LAYOUTS["safetensors"](tmp_path, weights()), f"cuda:{count}")
