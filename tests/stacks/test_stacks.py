"""Every stack in docs/reference/stacks.md, on the simulator alone and under the sanitizer."""

import socket

import pytest

from tests.processes import torchrun
from tests.stacks.running import TRITON, run_stack

pytestmark = pytest.mark.parametrize("tool", ["sim", "check"])
WAYS = (
    "ddp zero fsdp1 fsdp1_offload fsdp2 fsdp2_offload fsdp2_from_meta sharded_attention tensor_parallel "
    "pipeline resume compiled"
)


def accelerate_launch(*options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    return ["-m", "accelerate.commands.launch", *address, *options]


@pytest.mark.parametrize("backend", ["cuda", "npu"])
def test_torch_distributed(tmp_path, tool, backend):
    machine = f"--backend {backend}"
    run_stack(tool, tmp_path, f"torch_distributed.py {WAYS}", launcher=torchrun(2), machine=machine)


@pytest.mark.parametrize("backend", ["cuda", "npu"])
def test_async_save(tmp_path, tool, backend):
    # torch's writing thread waits for the first GPU's stream, on every rank.
    finds = ("wrong-card", "torch_distributed.py") if backend == "cuda" else None
    options = {"launcher": torchrun(2), "machine": f"--backend {backend}", "finds": finds}
    run_stack(tool, tmp_path, "torch_distributed.py resume_async", **options)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tp"])
def test_fabric(tmp_path, tool, strategy):
    race = "stream-race", "lightning_fabric/strategies/ddp.py"  # See notebook 07.
    run_stack(tool, tmp_path, f"fabric.py {strategy}", finds=race if strategy == "ddp" else None)


@pytest.mark.parametrize(
    ("backend", "options"),
    [("cuda", ""), ("cuda", "--use_fsdp --fsdp_version=2 --num_processes=2"), ("npu", "")],
)
def test_accelerate_launch(tmp_path, tool, backend, options):
    launcher = accelerate_launch(*options.split())
    run_stack(tool, tmp_path, "accelerated.py", launcher=launcher, machine=f"--backend {backend}")


@pytest.mark.parametrize("backend", ["cuda", "npu", "mps"])
def test_hugging_face(tmp_path, tool, backend):
    run_stack(tool, tmp_path, "hugging_face.py", machine=f"--backend {backend}")


@pytest.mark.parametrize("backend", ["cuda", "npu"])
def test_grpo_with_lora_on_two_ranks(tmp_path, tool, backend):
    run_stack(tool, tmp_path, "grpo.py", launcher=accelerate_launch(), machine=f"--backend {backend}")


def test_megatron_at_tensor_parallel_two(tmp_path, tool):
    run_stack(tool, tmp_path, "megatron_gpt.py", launcher=torchrun(2))


def test_ligers_triton_kernels(tmp_path, tool):
    run_stack(tool, tmp_path, "liger.py", releases=[TRITON, "liger-kernel==0.8.7"])


def test_verls_fused_cross_entropy(tmp_path, tool):
    releases = [
        TRITON,
        "verl==0.9.1",
        "tensordict==0.10.0",
        "omegaconf==2.3.0",
        "antlr4-python3-runtime==4.9.3",
    ]
    run_stack(tool, tmp_path, "verl_cross_entropy.py", launcher=torchrun(2), releases=releases)
