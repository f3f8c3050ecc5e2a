"""Where NCCL differs from gloo."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from devsafe._tools.verify.checks import CAN_FORK, CUDA_LIKE, check, expect, raises
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

# Each is a statement, and what its error says.
REFUSED = {
    "dist.all_reduce(card.cpu())": "No backend type associated with device type cpu",
    "dist.all_reduce(card.T)": "contiguous",
    "dist.all_reduce(card.short())": "not supported",
    "dist.all_reduce(card.long(), dist.ReduceOp.BAND)": "Cannot use ReduceOp.BAND",
    "dist.all_reduce(card.to_sparse())": "sparse",
    "dist.all_gather_into_tensor(card[0], card)": "world_size times input tensor size",
    "dist.recv(card)": "recvAnysource",
    "dist.monitored_barrier()": "GLOO",
}
ACCEPTED = (
    "dist.all_gather_into_tensor(card.new_empty(6), card)",
    "dist.reduce_scatter_tensor(card.new_empty(6), card)",
    "dist.all_reduce(card.new_ones(2, 3, 2, 2).to(memory_format=torch.channels_last))",
    "dist.all_gather_into_tensor(*[card.to(torch.float8_e4m3fn)] * 2)",
)


@contextlib.contextmanager
def _group(folder: str, rank: int = 0, size: int = 1, card: torch.device | None = None) -> Iterator[None]:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    meeting = Path(folder, "store").as_uri()
    dist.init_process_group(
        "nccl", meeting, timedelta(seconds=60), world_size=size, rank=rank, device_id=card
    )
    try:
        yield
    finally:
        dist.destroy_process_group()


@check([*REFUSED, *ACCEPTED], backends=CUDA_LIKE, platforms=CAN_FORK)
def what_nccl_refuses(rig: Rig, statement: str) -> None:
    """NCCL refuses host, scattered, sparse and int16 tensors, and compares sizes by their elements alone."""
    names = {"torch": torch, "dist": dist, "card": torch.ones(2, 3, device=rig.card)}
    outcome = raises(Exception, REFUSED[statement]) if statement in REFUSED else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, _group(folder), outcome:
        eval(statement, names)
        rig.wait()


@check(backends=CUDA_LIKE, platforms=CAN_FORK)
def a_wait_orders_the_current_stream_alone(rig: Rig) -> None:
    """An asynchronous collective's wait() orders the current stream, and neither the host nor another stream."""
    source, target = torch.ones(256, device=rig.card), torch.zeros(256, device=rig.card)
    side = rig.api.Stream()
    with tempfile.TemporaryDirectory() as folder, _group(folder):
        dist.all_gather_into_tensor(torch.empty_like(source), source)  # Making the communicator waits.
        expect("the sum at first", target.sum().item(), 0)
        with rig.api.stream(side):
            rig.stall()
            work = dist.all_gather_into_tensor(target, source, async_op=True)
            work.wait()
        expect("the sum on a stream that has not waited", target.sum().item(), 0)
        work.wait()
        expect("the sum once it has", target.sum().item(), 256)


def _reduce(rig: Rig, folder: str, rank: int, index: int) -> str:
    rig.api.set_device(index)
    total = torch.ones(1, device=rig.device(index))
    try:
        with _group(folder, rank, size=2, card=total.device):
            dist.all_reduce(total)
            return f"the sum is {total.item():.0f}"
    except dist.DistBackendError as error:
        return str(error)


def _two_ranks(rig: Rig, indices: tuple[int, int]) -> list[str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        peer() as first,
        peer() as second,
        ThreadPoolExecutor() as pool,
    ):
        calls = [
            pool.submit(process.call, _reduce, rig, folder, rank, indices[rank])
            for rank, process in enumerate((first, second))
        ]
        return [call.result() for call in calls]


@check(backends=CUDA_LIKE, platforms=CAN_FORK)
def two_ranks_on_one_card_are_refused(rig: Rig) -> str:
    """Two ranks on one GPU fail when their communicator is made."""
    answers = _two_ranks(rig, (0, 0))
    expect("which ranks were refused", ["invalid usage" in answer for answer in answers], [True, True])
    return "it says Duplicate GPU" if "Duplicate GPU" in answers[0] else "it does not say Duplicate GPU"


@check(backends=CUDA_LIKE, platforms=CAN_FORK, cards=2)
def two_ranks_on_two_cards_reduce(rig: Rig) -> None:
    """Two ranks on two GPUs reduce."""
    expect("the answers", _two_ranks(rig, (0, 1)), ["the sum is 2"] * 2)
