"""Two ranks under torchrun. A comment names the rule of the finding that must have a site on its line."""

import torch
import torch.distributed as dist
from scenarios import play
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
gloo = dist.new_group(backend="gloo")


def ones(size=4, **options):
    return torch.ones(size, **{"device": "cuda", **options})


def result_used_before_the_wait(faulty):
    total = ones()
    work = dist.all_reduce(total, async_op=True)  # unwaited-collective
    if not faulty:
        work.wait()
    total.div_(2)  # unwaited-collective


def input_refilled_before_the_wait(faulty):
    part = ones()
    work = dist.all_gather_into_tensor(ones(8), part, async_op=True)  # unwaited-collective
    part.zero_() if faulty else part.sum()  # unwaited-collective
    work.wait()


def wait_on_another_stream(faulty):
    side, total = torch.cuda.Stream(), ones()
    work = dist.all_reduce(total, async_op=True)  # unwaited-collective
    with torch.cuda.stream(side if faulty else None):
        work.wait()
    total.tolist()  # unwaited-collective


def wait_for_an_earlier_collective(faulty):
    first, second = ones(), ones()
    earlier = dist.all_reduce(first, async_op=True)
    later = dist.all_reduce(second, async_op=True)  # unwaited-collective
    (earlier if faulty else later).wait()
    first + second  # unwaited-collective


def parts_of_one_bucket(faulty):
    bucket = ones(8)
    work = dist.all_reduce(bucket[:4], async_op=True)  # unwaited-collective
    bucket[3 if faulty else 4 :].zero_()  # unwaited-collective
    work.wait()


def root_may_read_what_it_broadcasts(faulty):
    weights = ones()
    work = dist.broadcast(weights, src=0, async_op=True)  # unwaited-collective
    if faulty or rank == 0:
        weights.sum()  # unwaited-collective
    work.wait()


def freeing_is_no_use(faulty):
    total = ones()
    work = dist.all_reduce(total, async_op=True)  # unwaited-collective
    if faulty:
        total.cpu()  # unwaited-collective
    del total
    ones()
    work.wait()


def other_ways_to_wait(faulty):
    def poll(work):
        while not work.is_completed():
            pass

    waits = [
        poll,
        lambda work: work.get_future().wait(),
        lambda work: work.get_future().then(lambda done: done.value()[0].div_(2)).wait(),
        lambda work: torch.futures.wait_all([work.get_future()]),
        lambda work: torch.cuda.synchronize(),
        lambda work: dist.barrier(),
    ]
    for wait in [lambda work: work.get_future()] if faulty else waits:
        total = ones()
        wait(dist.all_reduce(total, async_op=True))  # unwaited-collective
        total.mul_(2)  # unwaited-collective


def received_before_the_wait(faulty):
    inbox = ones()
    calls = [dist.P2POp(dist.isend, ones(), 1 - rank), dist.P2POp(dist.irecv, inbox, 1 - rank)]
    works = dist.batch_isend_irecv(calls)  # unwaited-collective
    for work in [] if faulty else works:
        work.wait()
    inbox.sum()  # unwaited-collective


def unwaited_on_the_host(faulty):
    count = ones(device="cpu")
    work = dist.all_reduce(count, group=gloo, async_op=True)  # unwaited-collective
    torch.cuda.synchronize() if faulty else work.wait()
    count.numpy()  # unwaited-collective
    work.wait()


def functional_collective(faulty):
    part = ones()
    whole = functional.all_gather_tensor(part, 0, dist.group.WORLD)  # unwaited-collective
    if not faulty:
        whole + 1
    part.zero_()  # unwaited-collective
    whole + 1


def download_sent_through_gloo(faulty):
    host = ones().to("cpu", non_blocking=faulty)  # unwaited-read
    dist.all_gather([host.new_empty(4), host.new_empty(4)], host, gloo)  # unwaited-read


def blocking_collective_on_a_side_stream(faulty):
    side, total = torch.cuda.Stream(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(total)  # stream-race
    if not faulty:
        torch.cuda.current_stream().wait_stream(side)
    total.sum()  # stream-race
    side.synchronize()


def ddp_waits_for_its_own_hooks(faulty):
    for hook in (None, default_hooks.allreduce_hook, default_hooks.bf16_compress_hook):
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(4, 1).cuda(), gradient_as_bucket_view=True
        )
        if hook:
            model.register_comm_hook(None, hook)
        for _ in range(2):
            model(ones()).sum().backward()
            gradient = model.module.weight.grad.mul_(2)
    if faulty:
        dist.all_reduce(gradient, async_op=True)  # unwaited-collective
        gradient.norm()  # unwaited-collective


def collective_in_a_gradient_hook(faulty):
    weight, works = ones(requires_grad=True), []

    def reduce(leaf):
        works.append(dist.all_reduce(leaf.grad, async_op=True))  # unwaited-collective

    weight.register_post_accumulate_grad_hook(reduce)
    weight.sum().backward()
    if not faulty:
        works[0].wait()
    weight.grad.norm()  # unwaited-collective


def host_tensor(faulty):
    length = torch.tensor([42])  # host-collective
    dist.broadcast(length, src=0, group=None if faulty else gloo)  # host-collective


def tensor_with_gaps(faulty):
    column = torch.ones(4, 4, device="cuda")[:, 0]  # device-error
    dist.all_reduce(column if faulty else column.contiguous())  # device-error


def different_collectives(faulty):
    group = dist.new_group()
    if faulty and rank:
        dist.broadcast(ones(), src=0, group=group)  # mismatched-collectives
    else:
        dist.all_reduce(ones(), group=group)  # mismatched-collectives
    torch.cuda.synchronize()


def different_sizes(faulty):
    group, size = dist.new_group(), 4 + rank
    outputs = [ones(size), ones(size)] if faulty else [ones(4), ones(5)]
    dist.all_gather(outputs, ones(size), group=group)  # mismatched-collectives


def different_dtypes_of_one_size(faulty):
    dtype = torch.float16 if faulty and rank else torch.bfloat16
    dist.broadcast(ones(dtype=dtype), src=0, group=dist.new_group())  # mismatched-collectives


def different_reductions_on_gloo(faulty):
    reduction = dist.ReduceOp.MAX if faulty and rank else dist.ReduceOp.SUM
    dist.all_reduce(ones(device="cpu"), reduction, dist.new_group(backend="gloo"))  # mismatched-collectives


def splits_that_do_not_fit(faulty):
    sent = [1, 3]
    received = sent if faulty else [sent[rank]] * 2
    output, group = ones(sum(received)), dist.new_group()
    dist.all_to_all_single(output, ones(), received, sent, group)  # mismatched-collectives


def one_rank_skips_a_collective(faulty):
    group = dist.new_group()
    dist.barrier(group, device_ids=[rank])
    if not (faulty and rank):
        dist.all_reduce(ones(), group=group)  # mismatched-collectives
    dist.destroy_process_group(group)  # mismatched-collectives


def groups_in_another_order(faulty):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group, device_ids=[rank])
    for group in reversed(groups) if faulty and rank else groups:
        dist.all_reduce(total := ones(), group=group)  # mismatched-collectives
        total.tolist()


def settle():
    dist.barrier(gloo)
    torch.cuda.synchronize()


play(globals(), settle)
