"""torch's own ways to train on several cards. The arguments name them."""

import os
import sys

import reference
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard, distribute_tensor, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard

torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
dist.init_process_group(f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = dist.init_device_mesh(device.type, (ranks,))


def assert_trained(model):
    options = state_dict.StateDictOptions(full_state_dict=True)
    reference.assert_trained(state_dict.get_model_state_dict(model, options=options))


def train_and_compare(model, optimizer=None):
    reference.train(model, optimizer or reference.optimizer_for(model), device, rank, ranks)
    assert_trained(model)


def fully_sharded(**options):
    model = reference.network().to(device)
    for module in (model[0], model[2], model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def ddp():
    train_and_compare(nn.parallel.DistributedDataParallel(reference.network().to(device)))


def zero():
    model = nn.parallel.DistributedDataParallel(reference.network().to(device), gradient_as_bucket_view=True)
    train_and_compare(
        model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    )


def fsdp1(**options):
    policy = ModuleWrapPolicy({nn.Linear})
    train_and_compare(
        fsdp.FullyShardedDataParallel(
            reference.network(), auto_wrap_policy=policy, device_id=device, **options
        )
    )


def fsdp1_offload():
    fsdp1(cpu_offload=fsdp.CPUOffload(offload_params=True))


def fsdp2():
    train_and_compare(fully_sharded())


def fsdp2_offload():
    model = fully_sharded(offload_policy=fsdp.CPUOffloadPolicy())
    reference.train(model, reference.optimizer_for(model), device, rank, ranks)
    reference.assert_trained({name: x.to(device).full_tensor() for name, x in model.state_dict().items()})


def fsdp2_from_meta():
    """Each rank draws its own shard, from its own offset in the generator."""
    model = fsdp.fully_shard(nn.Linear(64, 64, device="meta"), mesh=mesh).to_empty(device=device)
    torch.manual_seed(0)
    nn.init.normal_(model.weight)
    weight = model.weight.full_tensor()
    assert weight.unique().numel() > 0.99 * weight.numel() and 0.9 < weight.std() < 1.1


def attention(x):
    output = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    return output.detach(), *torch.autograd.grad(output.square().sum(), x)


def sharded_attention():
    """By heads, and then along the sequence as a ring."""
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float16, 5e-2)):
        x = torch.randn(1, 2, 128, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
        expected = attention(x.clone().requires_grad_())
        by_heads = attention(distribute_tensor(x.to(device), mesh, [Shard(1)]).requires_grad_())
        results = [[part.full_tensor() for part in by_heads]]
        x = x.to(device)
        with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2], no_restore_buffers={x}):
            by_rows = attention(x.requires_grad_())
        results.append(context_parallel_unshard(mesh, list(by_rows), [2, 2]))
        torch.testing.assert_close(
            results, [expected] * 2, check_device=False, atol=tolerance, rtol=tolerance
        )


def tensor_parallel():
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(reference.network().to(device), mesh, plan)
    reference.train(model, reference.optimizer_for(model), device)
    assert_trained(model)


def pipeline():
    whole = reference.network()
    part = (whole[:2], whole[2:])[rank].to(device)
    schedule = ScheduleGPipe(PipelineStage(part, rank, ranks, device), 2, loss_fn=nn.functional.mse_loss)
    optimizer = reference.optimizer_for(part)
    for step in range(reference.STEPS):
        rows = reference.batch(step).to(device)
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(rows)
        else:
            schedule.step(target=rows.sin())
        optimizer.step()
    states = [None] * ranks
    dist.all_gather_object(states, part.cpu().state_dict())
    reference.assert_trained(states[0] | states[1])


def resume(save=checkpoint.save, folder="saved"):
    """One step under FSDP2, and the others under DDP from its sharded checkpoint."""
    model = fully_sharded()
    optimizer = reference.optimizer_for(model)
    reference.train(model, optimizer, device, rank, ranks, steps=[0])
    weights, moments = state_dict.get_state_dict(model, optimizer)
    save({"weights": weights, "moments": moments}, checkpoint_id=folder)

    model = nn.parallel.DistributedDataParallel(reference.network().to(device))
    optimizer = reference.optimizer_for(model)
    weights, moments = state_dict.get_state_dict(model, optimizer)
    checkpoint.load({"weights": weights, "moments": moments}, checkpoint_id=folder)
    state_dict.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    reference.train(model, optimizer, device, rank, ranks, steps=range(1, reference.STEPS))
    assert_trained(model)


def resume_async():
    resume(lambda *args, **kwargs: checkpoint.async_save(*args, **kwargs).result(), "saved_async")


def compiled():
    model = fully_sharded()
    reference.train(torch.compile(model), reference.optimizer_for(model), device, rank, ranks)
    assert_trained(model)
    model = nn.parallel.DistributedDataParallel(reference.network().to(device))
    reference.train(torch.compile(model), reference.optimizer_for(model), device, rank, ranks)
    assert_trained(model)


for name in sys.argv[1:]:
    print(name, flush=True)
    globals()[name]()
dist.destroy_process_group()
