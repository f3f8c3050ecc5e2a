"""A data-parallel step, each rank on its own GPU: torchrun --nproc-per-node 2 torchrun_script.py"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import devsafe


def make_batch(rank: int) -> dict:
    """As a data loader might give it: a host tensor, a list of numbers and some text."""
    features = torch.randn(4, 8, generator=torch.Generator().manual_seed(rank))
    return {"features": features, "targets": [0.0, 1.0, 0.5, float(rank)], "source": f"shard {rank}"}


def compute_loss(model: nn.Module, features: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(features).squeeze(-1), targets)


def train_step(checkpoint: str, device: torch.device) -> dict[str, Tensor]:
    model = nn.Linear(8, 1, device="meta")
    model.load_state_dict(devsafe.load(checkpoint), assign=True)
    parallel = DistributedDataParallel(model)
    batch = devsafe.move(make_batch(dist.get_rank()), device, tensorize=["targets"])
    devsafe.check_device(batch, device)
    compute_loss(parallel, batch["features"], batch["targets"]).backward()
    return devsafe.move({name: parameter.grad for name, parameter in model.named_parameters()}, "cpu")


def gradients_on_cpu(model: nn.Module, ranks: int) -> dict[str, Tensor]:
    for batch in map(make_batch, range(ranks)):
        (compute_loss(model, batch["features"], torch.tensor(batch["targets"])) / ranks).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def main() -> None:
    device = devsafe.resolve_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        torch.manual_seed(0)
        reference = nn.Linear(8, 1)
        with tempfile.TemporaryDirectory() as checkpoint:
            save_file(reference.state_dict(), Path(checkpoint, "model.safetensors"))
            gradients = train_step(checkpoint, device)
        torch.testing.assert_close(gradients, gradients_on_cpu(reference, dist.get_world_size()))
        print(f"Rank {dist.get_rank()} on {device} has the CPU's gradients.")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
