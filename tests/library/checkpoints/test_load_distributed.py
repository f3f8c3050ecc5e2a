"""Folders written by torch.distributed.checkpoint."""

import os
import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import devsafe
from tests.checkpoints import assert_same, refusal, trained, weights, write_distributed
from tests.processes import LOOPBACK, run_script

leaves = st.integers() | st.none() | st.tuples(st.floats(0, 1)) | st.integers(0, 3).map(torch.arange)
names = st.text("ab01", min_size=1, max_size=2)
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(names, inner, min_size=1),
    max_leaves=8,
)


@settings(max_examples=25)
@given(st.dictionaries(names, trees, min_size=1, max_size=3))
def test_any_nesting_is_restored(tmp_path_factory, state):
    loaded = devsafe.load(write_distributed(tmp_path_factory.mktemp("tree"), state), "cpu")
    assert repr(loaded) == repr(state)


def test_training_resumes_with_the_optimizers_and_the_schedulers_state(tmp_path):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    loaded = devsafe.load(write_distributed(tmp_path, state), "cpu")
    assert_same(loaded["model"], model.state_dict())
    resumed, resumed_optimizer = trained()
    resumed_optimizer.load_state_dict(loaded["optimizer"])
    assert_same(resumed_optimizer.state[resumed[0].weight], optimizer.state[model[0].weight])
    assert loaded["scheduler"] == scheduler.state_dict()


def test_the_metadata_stands_for_its_folder(tmp_path):
    write_distributed(tmp_path, weights())
    assert_same(devsafe.load(tmp_path / ".metadata", "cpu"), weights())


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_cut_or_missing_file_is_named(tmp_path, name, share):
    whole = (write_distributed(tmp_path, weights()) / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(len(whole) * share)])
    message = refusal(tmp_path)
    assert name in message and "truncated" in message
    (tmp_path / name).unlink()
    assert name in refusal(tmp_path)


def test_a_damaged_name_raises_nothing_but_the_checkpoint_error(tmp_path):
    state = {"w": torch.ones(2), "step": 3}
    content = (write_distributed(tmp_path, state) / ".metadata").read_bytes()
    for word in set(re.findall(rb"[a-z_]{3,}", content)):
        (tmp_path / ".metadata").write_bytes(content.replace(word, word[:-1] + b"X"))
        try:
            assert repr(list(devsafe.load(tmp_path, "cpu").values())) == repr(list(state.values()))
        except devsafe.CheckpointError as error:
            assert ".metadata" in str(error)


def test_another_encoding_is_not_called_damage(tmp_path):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    write_distributed(tmp_path, {"w": torch.ones(9)}, serialization_format=SerializationFormat.SAFETENSORS)
    assert "not in torch.save's format" in refusal(tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_the_files_is_run(tmp_path):
    folder = write_distributed(tmp_path / "saved", weights() | {"hook": MakesAFolder(tmp_path / "ran")})
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = MakesAFolder(tmp_path / "ran")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same(devsafe.load(folder, "cpu", keys=list(weights())), weights())
    assert "weights_only=True" in refusal(folder)
    assert not (tmp_path / "ran").exists()


def test_two_ranks_write_and_one_reads_with_no_collective(tmp_path):
    source = """
        import os, sys, torch, devsafe
        import torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        whole = torch.arange(15.0).reshape(5, 3)
        model = {
            "rows": distribute_tensor(whole, mesh, [Shard(0)]),
            "columns": distribute_tensor(whole, mesh, [Shard(1)]),
            "one row": distribute_tensor(whole[:1], mesh, [Shard(0)]),
            "copies": distribute_tensor(whole, mesh, [Replicate()]),
        }
        dcp.save({"model": model, "step": 3}, checkpoint_id="together")
        dcp.save({"model": model}, checkpoint_id="apart", use_collectives=False)
        dist.barrier()
        if rank == 0:
            assert os.wait()[1] == 0
            print(devsafe.load("together", "cpu")["model"]["rows"].sum().item())
        sys.stdout.flush()
        os._exit(0)
    """
    if not hasattr(os, "fork"):
        pytest.skip("the second rank is forked")
    assert run_script(tmp_path, source, env=LOOPBACK, cwd=tmp_path).stdout.endswith("105.0\n")
    whole, loaded = torch.arange(15.0).reshape(5, 3), devsafe.load(tmp_path / "together", "cpu")
    assert_same(loaded["model"], {"rows": whole, "columns": whole, "one row": whole[:1], "copies": whole})
    assert loaded["step"] == 3
    assert "'__0.metadata', '__0_0.distcp'" in refusal(tmp_path / "apart")
    assert "only part of 'model.rows'" in refusal(tmp_path / "apart" / "__0.metadata")
