"""Lightning Fabric with the strategy that the argument names."""

import sys

import reference
import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.tensor import parallel


def split_layers(model, mesh):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh["tensor_parallel"], plan)


name = sys.argv[1]
strategies = {
    "ddp": lambda: "ddp",
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type="full"),
    "tp": lambda: ModelParallelStrategy(
        split_layers, data_parallel_size=1, tensor_parallel_size=2, save_distributed_checkpoint=False
    ),
}
fabric = Fabric(devices=2, strategy=strategies[name]())
fabric.launch()
assert fabric.device.type == "cuda"
model = fabric.setup_module(reference.network())
optimizer = fabric.setup_optimizers(reference.optimizer_for(model))
share = (0, 1) if name == "tp" else (fabric.global_rank, 2)
reference.train(model, optimizer, fabric.device, *share, backward=fabric.backward)
fabric.save("trained.ckpt", {"model": model})
fabric.barrier()
reference.assert_trained(torch.load("trained.ckpt", map_location="cpu")["model"])
