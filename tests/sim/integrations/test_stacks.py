"""The stacks that `make test` has time for. A check runs its command on the simulator, so it covers both."""

from tests.processes import torchrun
from tests.stacks.running import run_stack


def test_torchs_own_parallelism(tmp_path):
    ways = "ddp fsdp1 fsdp1_offload fsdp2 fsdp2_offload fsdp2_from_meta"
    ways += " sharded_attention tensor_parallel pipeline resume"
    run_stack("check", tmp_path, f"torch_distributed.py {ways}", launcher=torchrun(2))


def test_hugging_face_picks_the_npu(tmp_path):
    run_stack("check", tmp_path, "hugging_face.py", machine="--backend npu")


def test_fabric_with_tensor_parallelism(tmp_path):
    run_stack("check", tmp_path, "fabric.py tp")
