"""An intact file is never called damaged, and what the message advises does open it."""

import argparse
import collections
import gzip
import json
import pickle
import re

import numpy
import pytest
import torch

import devsafe
from tests.checkpoints import assert_same, refusal, weights, write_shards

pytestmark = pytest.mark.filterwarnings("ignore")
BLAME = re.compile("is truncated|is damaged|save it again")


def follow(path):
    """The contents, from `load` or else from the call that its error names."""
    try:
        return devsafe.load(path, "cpu")
    except devsafe.CheckpointError as error:
        message = str(error)
    assert str(path) in message and not BLAME.search(message)
    return eval(re.search(r"[Rr]ead it with (torch.load\(.+?\))", message)[1], {"torch": torch, "path": path})


@pytest.mark.parametrize("extra", [numpy.arange(3), argparse.Namespace(lr=0.1), collections.deque([1])])
@pytest.mark.parametrize("zipped", [True, False])
def test_the_advice_opens_a_file_with_objects(tmp_path, extra, zipped):
    torch.save({"extra": extra}, tmp_path / "run.pt", _use_new_zipfile_serialization=zipped)
    assert repr(follow(tmp_path / "run.pt")["extra"]) == repr(extra)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_any_pickle_protocol(tmp_path, protocol, zipped):
    torch.save(
        weights(), tmp_path / "run.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    assert_same(follow(tmp_path / "run.pt"), weights())


def test_programs_and_lone_tensors_are_read_by_the_call_that_is_named(tmp_path):
    model, batch = torch.nn.Linear(2, 2), torch.ones(2)
    if hasattr(torch.jit, "script"):  # torch 2.16 has removed it.
        torch.jit.script(model).save(tmp_path / "script.pt")
        assert torch.equal(follow(tmp_path / "script.pt")(batch), model(batch))
    torch.save(model, tmp_path / "module.pt")
    assert torch.equal(follow(tmp_path / "module.pt")(batch), model(batch))
    torch.save(batch, tmp_path / "tensor.pt")
    assert torch.equal(follow(tmp_path / "tensor.pt"), batch)


def safetensors_of(dtype):
    header = json.dumps({"w": {"dtype": dtype, "shape": [4], "data_offsets": [0, 3]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(3)


FOREIGN = {
    "starts with b'GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "starts with b'\\x1f\\x8b": gzip.compress(b"weights", mtime=0),
    "the library that wrote it": pickle.dumps(list(range(200))),
    "upgrade safetensors": safetensors_of("F6_E9M9"),
    "unknown dtype": safetensors_of("F6_E2M3"),
    '"weight_map"': b'{"model_type": "gpt2"}',
}


@pytest.mark.parametrize("named", FOREIGN)
@pytest.mark.parametrize("name", ["blob", "model.safetensors"])
def test_other_formats_are_not_blamed(tmp_path, named, name):
    (tmp_path / name).write_bytes(FOREIGN[named])
    message = refusal(tmp_path / name).removeprefix(str(tmp_path))
    assert named in message and not BLAME.search(message)


@pytest.mark.parametrize("name", ["blob0123", "index.txt", "model.safetensors.index.fp16.json"])
def test_an_index_under_any_name(tmp_path, name):
    index, _ = write_shards(tmp_path, weights())
    assert_same(devsafe.load(index.rename(tmp_path / name), "cpu"), weights())
