"""An intact file is never called damaged, and what the message advises does open it."""

import argparse
import collections
import datetime
import fractions
import gzip
import json
import pathlib
import pickle
import re
import zipfile

import numpy
import pytest
import torch

import devsafe
from tests.checkpoints import OLD, assert_same, refusal, weights, write_distributed, write_shards

pytestmark = pytest.mark.filterwarnings("ignore")
BLAME = re.compile("truncated|damaged|save it again")


def follow(path):
    """Do as each message says, with nothing but torch imported. Gives the contents and the steps taken."""
    before = torch.serialization.get_safe_globals()
    try:
        for steps in range(9):
            try:
                return devsafe.load(path, "cpu"), steps
            except devsafe.CheckpointError as error:
                message = str(error).removeprefix(str(path))
            assert not BLAME.search(message)
            if allowing := re.search("run (.+) first", message):
                exec(allowing[1], {})
            else:
                call = re.search(r"[Rr]ead it with (.+\))\.$", message)[1]
                return eval(call, {"torch": torch, "numpy": numpy, "path": path}), steps + 1
        pytest.fail(f"the advice leads nowhere: {message}")
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


EXTRAS = {
    "scalars": [numpy.float64(0.5), numpy.int32(3), numpy.bool_(True), numpy.str_("a")],
    "arrays": [numpy.arange(3, dtype=code) for code in ("f2", "u8", "c8", "i1", "m8[s]")],
    "a generator's state": numpy.random.RandomState(0).get_state(),
    "several classes": [argparse.Namespace(lr=0.1), datetime.date(2020, 1, 2), fractions.Fraction(1, 3)],
    "builtins": [range(3), slice(2), frozenset([1])],
    "a path": pathlib.PurePosixPath("runs/a"),
    "a defaultdict": collections.defaultdict(list, a=[1]),
    "a deque": collections.deque([1]),
}


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("core", [b"numpy.core.", b"numpy._core."])
def test_one_piece_of_advice_opens_a_file_with_objects(tmp_path, extra, core):
    torch.save({"extra": EXTRAS[extra]}, tmp_path / "saved.pt")
    with (
        zipfile.ZipFile(tmp_path / "saved.pt") as source,
        zipfile.ZipFile(tmp_path / "run.pt", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, re.sub(rb"numpy\._?core\.", core, source.read(name)))
    contents, steps = follow(tmp_path / "run.pt")
    assert repr(contents["extra"]) == repr(EXTRAS[extra]) and steps == 1


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_advice_opens_the_old_format_too(tmp_path, extra):
    torch.save({"extra": EXTRAS[extra]}, tmp_path / "run.pt", _use_new_zipfile_serialization=False)
    assert repr(follow(tmp_path / "run.pt")[0]["extra"]) == repr(EXTRAS[extra])


def test_an_old_file_is_not_called_truncated_where_torch_refuses_its_format(tmp_path, monkeypatch):
    path, load = tmp_path / "run.pt", torch.load
    torch.save(weights(), path, _use_new_zipfile_serialization=False)

    def as_in_2_16(*arguments, weights_only, **options):
        if weights_only:
            raise pickle.UnpicklingError("Cannot use it with a checkpoint that is not in the zipfile format")
        return load(*arguments, weights_only=False, **options)

    if OLD:
        monkeypatch.setattr(torch, "load", as_in_2_16)
    assert "before torch 1.6" in refusal(path)
    assert_same(follow(path)[0], weights())


def test_the_advice_opens_a_distributed_checkpoint(tmp_path):
    assert follow(write_distributed(tmp_path, {"best": numpy.float32(0.5)})) == ({"best": 0.5}, 1)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_any_pickle_protocol(tmp_path, protocol, zipped):
    torch.save(
        weights(), tmp_path / "run.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    assert_same(follow(tmp_path / "run.pt")[0], weights())


def test_programs_and_arrays_are_read_by_the_call_that_is_named(tmp_path):
    model, batch = torch.nn.Linear(2, 2), torch.ones(2)
    if hasattr(torch.jit, "script"):  # torch 2.16 has removed it.
        torch.jit.script(model).save(tmp_path / "script.pt")
        assert torch.equal(follow(tmp_path / "script.pt")[0](batch), model(batch))
    torch.export.save(torch.export.export(model, (batch,)), tmp_path / "program.pt2")
    assert torch.equal(follow(tmp_path / "program.pt2")[0].module()(batch), model(batch))
    torch.save(model, tmp_path / "module.pt")
    assert torch.equal(follow(tmp_path / "module.pt")[0](batch), model(batch))
    numpy.savez(tmp_path / "arrays.npz", a=[1, 2])
    assert follow(tmp_path / "arrays.npz")[0]["a"].tolist() == [1, 2]
    numpy.save(tmp_path / "array.npy", [1, 2])
    assert follow(tmp_path / "array.npy")[0].tolist() == [1, 2]


def safetensors_of(dtype):
    header = json.dumps({"w": {"dtype": dtype, "shape": [4], "data_offsets": [0, 3]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(3)


FOREIGN = {
    "GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(64),
    "gzip": gzip.compress(b"weights", mtime=0),
    "plain pickle": pickle.dumps({}),
    "plain pickle, not": pickle.dumps(list(range(200))),
    "starts with b'(dp0": pickle.dumps({"a": 1}, protocol=0),
    "starts with b'\\x08": b"\x08\x07\x12\x07pytorch" + bytes(32),  # ONNX
    "starts with b'\\x81": b"\x81\xa6params\x80",  # msgpack
    "upgrade safetensors": safetensors_of("F6_E9M9"),
    "unknown dtype": safetensors_of("F6_E2M3"),
    '"weight_map"': b'{"model_type": "gpt2"}',
}


@pytest.mark.parametrize("named", FOREIGN)
@pytest.mark.parametrize("name", ["blob", "model.safetensors"])
def test_other_formats_are_told_and_not_blamed(tmp_path, named, name):
    (tmp_path / name).write_bytes(FOREIGN[named])
    message = refusal(tmp_path / name).removeprefix(str(tmp_path))
    assert named in message and not BLAME.search(message)


@pytest.mark.parametrize("name", ["blob0123", "index.txt", "model.safetensors.index.fp16.json"])
def test_an_index_under_any_name(tmp_path, name):
    index, _ = write_shards(tmp_path, weights())
    assert_same(devsafe.load(index.rename(tmp_path / name), "cpu"), weights())
