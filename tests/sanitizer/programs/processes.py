"""Scenarios that start processes. A comment names the rule of the finding that must have a site on its line."""

import multiprocessing
import os
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from scenarios import play

from devsafe._ipc import _probe

# This process never uses a GPU, so its forks can.
forks = multiprocessing.get_context("fork")

# The probe launches two Pythons, so one fork runs it for all the others.
with ProcessPoolExecutor(1, forks) as prober:
    verdict = prober.submit(_probe.probe_ipc, "cuda:0").result()
_probe.probe_ipc = lambda device: verdict


def run_all(*jobs):
    children = [forks.Process(target=job[0], args=job[1:]) for job in jobs]
    for child in children:
        child.start()  # forked
    for child in children:
        child.join()
    if any(child.exitcode for child in children):
        raise RuntimeError("a child has failed")


def two_ranks(work, backend="nccl", first=lambda rank: None):
    """With no launcher, as under mp.spawn."""

    def main(rank, file):
        first(rank)
        dist.init_process_group(backend, init_method=f"file://{file}", rank=rank, world_size=2)
        work(rank)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        run_all(*[(main, rank, f"{folder}/store") for rank in range(2)])


def ranks_share_a_card(faulty):
    def work(rank):
        count = torch.ones(1, device="cuda" if faulty else f"cuda:{rank}")  # shared-card
        dist.all_reduce(count)  # shared-card
        count.item()

    two_ranks(work)


def allocation_before_the_rank_knows_its_card(faulty):
    def first(rank):
        if not faulty:
            torch.cuda.set_device(rank)
        torch.zeros(1, device="cuda")  # wrong-card
        torch.cuda.set_device(rank)

    two_ranks(lambda rank: dist.all_reduce(torch.ones(1, device="cuda")), first=first)


def rank_that_only_names_its_card(faulty):
    def work(rank):
        dist.all_reduce(torch.ones(1, device=rank))
        torch.ones(1).to("cuda" if faulty else 2 + rank)  # wrong-card
        dist.barrier(device_ids=[rank])

    two_ranks(work)


def ranks_on_gloo_that_never_choose(faulty):
    def work(rank):
        torch.ones(1, device="cuda" if faulty else f"cuda:{1 - rank}")  # wrong-card
        dist.barrier()

    two_ranks(work, "gloo")


def context_on_another_card(faulty):
    def work():
        os.environ["LOCAL_RANK"] = "1"
        torch.ones(1, device="cuda:1")
        torch.cuda.synchronize(None if faulty else 1)  # wrong-card

    run_all((work,))


def helper_of_a_rank_on_another_card(faulty):
    def work():
        torch.ones(1, device="cuda:0" if faulty else "cuda:1")  # wrong-card

    def rank():
        os.environ["LOCAL_RANK"] = "1"  # resolve_device refuses a child that has only inherited it.
        run_all((work,))

    run_all((rank,))


def receive_fewer_than_were_sent(faulty):
    def work(rank):
        if rank:
            dist.recv(torch.ones(2 if faulty else 4, device=1), src=0)  # mismatched-collectives
        else:
            dist.send(torch.ones(4, device=0), dst=1)  # mismatched-collectives

    two_ranks(work)


def through_a_buffer(fill, take):
    """Two rounds, in which the processes take turns by signals."""
    near, far = forks.Pipe()

    def sender():
        near.send(buffer := torch.zeros(8, device="cuda"))
        for _ in range(2):
            fill(buffer)
            near.send("filled")
            near.recv()

    def receiver():
        buffer = far.recv()
        for _ in range(2):
            far.recv()
            take(buffer)
            far.send("taken")

    run_all((sender,), (receiver,))


def buffer_read_before_it_is_filled(faulty):
    def fill(buffer):
        buffer.add_(1)  # ipc-race
        if not faulty:
            torch.cuda.current_stream().synchronize()

    through_a_buffer(fill, lambda buffer: buffer.tolist())  # ipc-race


def buffer_refilled_while_it_is_read(faulty):
    def fill(buffer):
        buffer.add_(1)  # ipc-race
        torch.cuda.synchronize()

    def take(buffer):
        copy = buffer.clone()  # ipc-race
        if not faulty:
            copy.cpu()

    through_a_buffer(fill, take)


def halves_of_a_buffer(faulty):
    through_a_buffer(
        lambda buffer: buffer[:4].add_(1),  # ipc-race
        lambda buffer: buffer[3 if faulty else 4 :].sum().item(),  # ipc-race
    )


def export_of_a_side_streams_work(faulty):
    def work():
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            weights = torch.ones(4, device="cuda")  # stream-race
        if not faulty:
            torch.cuda.current_stream().wait_stream(side)
        multiprocessing.reduction.ForkingPickler.dumps(weights)  # stream-race

    run_all((work,))


def fork_after_the_first_use(faulty):
    def child():
        torch.ones(1, device="cuda")  # device-error

    def parent():
        torch.ones(1, device="cuda" if faulty else "cpu")  # device-error
        run_all((child,))

    run_all((parent,))


def pickled_for_a_process_without_a_card(faulty):
    near, far = forks.Pipe()

    def sender():
        rewards = torch.ones(2, device="cuda")
        near.send_bytes(pickle.dumps(rewards if faulty else rewards.cpu()))  # device-error

    def receiver():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        pickle.loads(far.recv_bytes())  # device-error

    run_all((sender,), (receiver,))


play(globals())
