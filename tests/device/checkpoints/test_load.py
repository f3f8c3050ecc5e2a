import argparse
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings

import devsafe
from tests.checkpoints import LAYOUTS, OLD, assert_same, trained, weights
from tests.load_oracles import (
    check_against_load_file,
    check_against_torch_load,
    flat_states,
    grad_modes,
    selections,
    training_states,
)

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


@pytest.mark.parametrize("layout", ["index", "torch.save", *OLD, "distributed"])
def test_too_big_for_the_card_leaves_nothing_allocated(little_room, tmp_path, layout):
    path = LAYOUTS[layout](tmp_path, {key: torch.ones(10 * MIB) for key in "abc"})
    before = torch.cuda.memory_allocated(0), torch.cuda.memory_reserved(0)
    with pytest.raises(
        devsafe.CheckpointError, match=r"too big for the memory of cuda:0.*125,8[23].,... bytes"
    ) as caught:
        devsafe.load(path, "cuda:0")
    assert "is free" in str(caught.value)
    # The error is still alive here, as it is in a handler that retries.
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
    assert (torch.cuda.memory_allocated(0), torch.cuda.memory_reserved(0)) == before
    assert devsafe.load(path, "cuda:0", keys=["c"])["c"][-1] == 1


@pytest.mark.parametrize("layout", ["index", "pickled shards"])
def test_an_interrupted_load_leaves_nothing_allocated(tmp_path, layout):
    def interrupt(done, total):
        if torch.cuda.memory_allocated(0) > before:
            raise KeyboardInterrupt

    path = LAYOUTS[layout](tmp_path, {"large": torch.ones(3 * MIB), **weights()})
    before = torch.cuda.memory_allocated(0)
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
    with pytest.raises(devsafe.DeviceResolutionError, match=f"cuda:{count}.* {count} cuda"):
        devsafe.load(LAYOUTS["safetensors"](tmp_path, weights()), f"cuda:{count}")


@every_layout
@pytest.mark.parametrize("keys", [None, ["big.weight", "small"]])
def test_skipped_entries_never_visit_the_card(tmp_path, layout, keys):
    tensors = {"big.weight": torch.ones(4 * MIB), "small": torch.ones(2), "other": torch.ones(3)}
    path = LAYOUTS[layout](tmp_path, tensors)
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.max_memory_allocated(0)
    loaded = devsafe.load(path, "cuda:0", keys=keys, skip=iter(["big.*"]))
    assert torch.cuda.max_memory_allocated(0) - before < MIB
    assert_same({"big.weight": loaded.pop("big.weight")}, {"big.weight": tensors["big.weight"]}, "cpu")
    assert_same(loaded, {key: tensors[key] for key in keys or tensors if key != "big.weight"}, "cuda:0")


@pytest.mark.parametrize("layout", ["torch.save", *OLD, "distributed"])
def test_skip_reaches_nested_entries_and_keeps_ties(tmp_path, layout):
    model, optimizer = trained()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": [torch.get_rng_state()]}
    state["ema"] = state["model"]
    loaded = devsafe.load(
        LAYOUTS[layout](tmp_path, state), "cuda:0", skip=["rng", "ema", "optimizer.**.step"]
    )
    assert_same(loaded["model"], state["model"], "cuda:0")
    assert_same(loaded["ema"], state["model"], "cpu")
    moments = loaded["optimizer"]["state"][0]
    assert moments["exp_avg"].is_cuda and moments["step"].is_cpu and loaded["rng"][0].is_cpu
    if layout != "distributed":  # That format stores each name apart.
        assert loaded["model"]._metadata == state["model"]._metadata
        for part in (loaded["model"], loaded["ema"]):
            assert part["0.weight"].data_ptr() == part["2.weight"].data_ptr()


@given(training_states(), selections, grad_modes)
def test_a_torch_save_file_gives_what_torch_load_gives(tmp_path_factory, state, selection, mode):
    check_against_torch_load(tmp_path_factory.mktemp("any"), state, "cuda:0", selection, mode)


@settings(max_examples=25)
@given(flat_states(), selections, grad_modes)
def test_a_safetensors_file_gives_what_load_file_gives(tmp_path_factory, state, selection, mode):
    check_against_load_file(tmp_path_factory.mktemp("any"), state, "cuda:0", selection, mode)


def test_keys_reach_into_a_module_that_was_allowed(tmp_path):
    torch.save({"model": torch.nn.Linear(2, 2), "step": 3}, tmp_path / "run.pt")
    with torch.serialization.safe_globals([torch.nn.Linear]):
        assert devsafe.load(tmp_path / "run.pt", "cuda:0", keys="model")["model"].weight.is_cuda


def test_tensors_of_many_pieces_are_read_ahead_onto_another_gpu(two_cards, card_0_untouched, tmp_path):
    tensors = {"a": torch.rand(3 * MIB + 1), "small": torch.rand(3), "b": torch.rand(1025, 1024).half()}
    assert_same(devsafe.load(LAYOUTS["safetensors"](tmp_path, tensors), "cuda:1"), tensors, "cuda:1")


def test_a_file_that_is_emptied_while_it_is_read_ahead_leaves_nothing_allocated(tmp_path):
    path = LAYOUTS["safetensors"](tmp_path, {"a": torch.ones(5 * MIB)})
    before = torch.cuda.memory_allocated(0)
    with pytest.raises(devsafe.CheckpointError, match="changed while") as caught:
        devsafe.load(path, "cuda:0", progress=lambda done, _: done and os.truncate(path, 0))
    assert caught.traceback and torch.cuda.memory_allocated(0) <= before
