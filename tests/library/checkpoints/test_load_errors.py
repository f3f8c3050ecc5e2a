import argparse
import json
import os
import pickle
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import devsafe
from tests.checkpoints import INDEX, LAYOUTS, OLD, refusal, weights, write_shards

FILES = ["safetensors", "torch.save", *OLD]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 352824413\n"


@given(st.sampled_from(FILES), st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_called_truncated(tmp_path_factory, layout, share):
    path = LAYOUTS[layout](tmp_path_factory.mktemp("cut"), weights())
    whole = path.read_bytes()
    path.write_bytes(whole[: int(len(whole) * share)])
    message = refusal(path)
    assert "truncated" in message and path.name in message


@given(st.data())
def test_a_damaged_header_raises_nothing_but_the_checkpoint_error(tmp_path_factory, data):
    path = LAYOUTS["safetensors"](tmp_path_factory.mktemp("damaged"), weights())
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, 400))] = data.draw(st.sampled_from(b'\0\xff"9[{x'))
    path.write_bytes(content)
    try:
        assert len(devsafe.load(path, "cpu")) == len(weights())
    except devsafe.CheckpointError as error:
        assert path.name in str(error)


def test_a_bad_last_shard_is_found_before_anything_is_read(tmp_path):
    index, shards = write_shards(tmp_path, weights())
    whole, calls = shards[-1].read_bytes(), []
    shards[-1].write_bytes(whole[:-1])
    message = refusal(index, progress=lambda *call: calls.append(call))
    assert shards[-1].name in message and "truncated" in message
    assert calls == []


@pytest.mark.parametrize("which", [0, -1], ids=["index", "shard"])
def test_a_git_lfs_pointer(tmp_path, which):
    index, shards = write_shards(tmp_path, weights())
    pointer = [index, *shards][which]
    pointer.write_text(LFS_POINTER)
    message = refusal(tmp_path)
    assert pointer.name in message and "version https://git-lfs" in message and "git lfs pull" in message


def test_every_missing_shard_is_named(tmp_path):
    index, shards = write_shards(tmp_path, weights())
    shards[0].unlink()
    shards[2].unlink()
    assert f"missing: {[shards[0].name, shards[2].name]}" in refusal(index)


def test_a_large_data_set_is_not_read_whole(tmp_path):
    with open(tmp_path / "prompts.jsonl", "wb") as file:
        file.write(b'{"prompt": "a"}\n')
        file.truncate(2**28 if os.name == "nt" else 2**40)  # Elsewhere the rest takes no room.
    assert "prompts.jsonl" in refusal(tmp_path / "prompts.jsonl")


def test_a_key_that_is_like_no_other_gets_a_list(tmp_path):
    message = refusal(LAYOUTS["safetensors"](tmp_path, weights()), keys="???")
    assert "'???'" in message and any(repr(key) in message for key in weights())


@pytest.mark.parametrize("left", [1, 3])
def test_shards_without_their_index_are_not_taken_for_a_model(tmp_path, left):
    index, shards = write_shards(tmp_path, weights())
    for path in [index, *shards[left:]]:
        path.unlink()
    assert repr(shards[0].name) in refusal(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unknown_key_gets_a_suggestion(tmp_path, layout):
    message = refusal(LAYOUTS[layout](tmp_path, weights()), keys=["mask", "embed.wieght"])
    assert "'embed.wieght'" in message and "['embed.weight'" in message


@pytest.mark.parametrize("pickled", [False, True])
def test_a_shard_that_lacks_what_the_index_promises(tmp_path, pickled):
    index, shards = write_shards(tmp_path, weights(), pickled=pickled)
    shards[1].write_bytes(shards[0].read_bytes())
    assert re.search(f"{shards[1].name} .*'head.weight'", refusal(index))


@pytest.mark.parametrize("name", ["../x", "a/../../x", "..\\x", "{absolute}", "C:x", "C:\\x"])
def test_an_index_cannot_point_outside_its_folder(tmp_path, name):
    save_file(weights(), tmp_path / "x")
    (tmp_path / "model" / "a").mkdir(parents=True)
    homes = {"mask": name.format(absolute=tmp_path / "x")}
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": homes}))
    assert "outside" in refusal(tmp_path / "model")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "x"', "truncated"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "'a' is given twice"),
        ('{"model_type": "gpt2"}', 'no "weight_map"'),
        ('{"weight_map": {}}', 'no "weight_map"'),
        ('{"weight_map": {"a": null}}', 'no "weight_map"'),
        ('{"weight_map": {"a": ""}}', "missing"),
        ('{"weight_map": {"a": "x\\u0000"}}', "missing"),
        ('// edited\n{"weight_map": {"a": "x"}}', "starts with b'// edited"),
        ("[]", "b'[]'"),
    ],
)
def test_a_bad_index(tmp_path, text, cause):
    (tmp_path / INDEX).write_text(text)
    assert cause in refusal(tmp_path)


def test_paths_that_name_no_single_checkpoint(tmp_path):
    assert "distilgpt2" in refusal(tmp_path / "distilgpt2")
    assert str(tmp_path) in refusal(tmp_path)
    for name in ("actor.safetensors", "critic.safetensors"):
        save_file(weights(), tmp_path / name)
    assert "['actor.safetensors', 'critic.safetensors']" in refusal(tmp_path)


def test_a_download_that_is_an_error_page(tmp_path):
    (tmp_path / "model.safetensors").write_text("<!DOCTYPE html><title>403</title>")
    assert "starts with b'<!DOCTYPE html>" in refusal(tmp_path)


def test_objects_are_unpickled_only_once_allowed(tmp_path):
    torch.save({"args": argparse.Namespace(lr=0.1)}, tmp_path / "run.pt")
    message = refusal(tmp_path / "run.pt")
    assert "add_safe_globals" in message and "argparse.Namespace" in message
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert devsafe.load(tmp_path / "run.pt", "cpu")["args"].lr == 0.1


def test_pickles_that_are_not_checkpoints(tmp_path):
    torch.save(torch.ones(2), tmp_path / "tensor.pt")
    assert " Tensor" in refusal(tmp_path / "tensor.pt")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"a": list(range(20))}, protocol=2))
    assert r"b'\x80" in refusal(tmp_path / "plain.pkl")


@pytest.mark.parametrize("layout", ["safetensors", "pickled shards"])
def test_an_error_in_the_progress_function_is_not_blamed_on_the_file(tmp_path, layout):
    def cancel(done, total):
        if done > total / 3:
            raise TimeoutError("cancelled")

    path = LAYOUTS[layout](tmp_path, {f"layer{number}": torch.ones(10_000) for number in range(6)})
    with pytest.raises(TimeoutError, match="cancelled"):
        devsafe.load(path, "cpu", progress=cancel)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "mtia", -1])
def test_a_device_that_is_not_there(tmp_path, device):
    with pytest.raises(devsafe.DeviceResolutionError):
        devsafe.load(LAYOUTS["safetensors"](tmp_path, weights()), device)
