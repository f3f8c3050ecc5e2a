import os
import socket

import pytest
import torch

from devsafe import WeightPublisher

if [name for _, name in socket.if_nameindex()] != ["lo"] or "VLLM_NO_USAGE_STATS" not in os.environ:
    raise pytest.UsageError("vLLM must not reach the network here. Run these tests with `make vllm-check`.")

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
if not torch.cuda.is_available():
    # vLLM insists on Triton, and accepts it without a driver only when the GPUs are hidden.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def trainer(engine):
    return engine.trainer()


@pytest.fixture
def publisher(trainer):
    with WeightPublisher(trainer) as publisher:
        yield publisher
