"""Sends a tensor between two processes that each have their own visibility mask."""

import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import Tensor

import devsafe
from devsafe import Parcel
from devsafe.sanitizer import Report, sanitize
from devsafe.sim import card_of

Way = tuple[Callable[[Connection, Tensor], None], Callable[[Connection], Tensor]]


def send_tensor(pipe: Connection, tensor: Tensor) -> None:
    pipe.send(tensor)


def receive_tensor(pipe: Connection) -> Tensor:
    return pipe.recv()


def send_parcel(pipe: Connection, tensor: Tensor) -> None:
    pipe.send(devsafe.share(tensor))


def receive_parcel(pipe: Connection) -> Tensor:
    return pipe.recv().open()


def send_through_host(pipe: Connection, tensor: Tensor) -> None:
    pipe.send(devsafe.share(tensor, transport="host"))


def receive_on_my_card(pipe: Connection) -> Tensor:
    parcel: Parcel[Tensor] = pipe.recv()
    return parcel.open("cuda:0")


TORCH: Way = send_tensor, receive_tensor
SHARE: Way = send_parcel, receive_parcel
THROUGH_HOST: Way = send_through_host, receive_on_my_card


def weights(count: int = 8) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


def _last_card() -> torch.device:
    return torch.device("cuda", torch.cuda.device_count() - 1)


def _sender(pipe: Connection, way: Way) -> dict[str, Any]:
    tensor = weights().to(_last_card())
    way[0](pipe, tensor)
    pipe.recv()  # an exporter has to outlive its receiver's use
    return {"sent as": str(tensor.device), "sent from card": card_of(tensor)}


def _receiver(pipe: Connection, way: Way) -> dict[str, Any]:
    try:
        tensor = way[1](pipe)
    except (torch.AcceleratorError, devsafe.DeviceResolutionError) as error:
        found = {"error": f"{type(error).__name__}: {str(error).splitlines()[0]}"}
    else:
        found = _whereabouts(tensor)
    pipe.send("done")
    return found


def _whereabouts(tensor: Tensor) -> dict[str, Any]:
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return {
        "received as": str(tensor.device),
        "claims card": int(visible[tensor.device.index]),
        "is on card": card_of(tensor),
        "next result on card": card_of(tensor * 2),
        "values": tensor.tolist(),
    }


def _under_mask(mask: str, answer: Connection, role: Callable[..., Any], *args: Any) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    answer.send(role(*args))


def _converse(roles: list[Callable[..., Any]], masks: tuple[str, str], *args: Any) -> list[Any]:
    """Run two roles in two processes with a pipe between them, and give what they return."""
    # This process never starts the runtime, so each fork reads its own mask and need not import torch again.
    context = torch.multiprocessing.get_context("fork")
    ends, processes, answers = context.Pipe(), [], []
    for role, mask, end in zip(roles, masks, ends, strict=True):
        ours, theirs = context.Pipe(duplex=False)
        processes.append(
            context.Process(target=_under_mask, args=(mask, theirs, role, end, *args), daemon=True)
        )
        processes[-1].start()
        theirs.close()
        answers.append(ours)
    found = {}
    while waiting := [answer for answer in answers if answer not in found]:
        found |= {answer: answer.recv() for answer in wait(waiting)}  # a role that dies ends this in EOFError
    for process in processes:
        process.join()
        assert process.exitcode == 0, f"a process ended with status {process.exitcode}"
    return [found[answer] for answer in answers]


def transfer(way: Way, pairs: list[tuple[str, str]]) -> list[dict[str, Any]]:
    """For each (sender's mask, receiver's mask), what became of a tensor on the sender's last card."""
    rows = []
    for masks in pairs:
        sent, received = _converse([_sender, _receiver], masks, way)
        rows.append({"sender's mask": masks[0], "receiver's mask": masks[1], **sent, **received})
    return rows


def sanitized(way: Way, pairs: list[tuple[str, str]]) -> Report:
    with sanitize(raises=False) as report:
        transfer(way, pairs)
    return report


def _timed_sender(pipe: Connection, ways: dict[str, Way], sizes: list[int], repeats: int) -> list[dict]:
    rows = []
    for nbytes in sizes:
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for name in [*ways] * repeats:
            tensor = torch.ones(nbytes, dtype=torch.uint8, device=_last_card())
            started = time.perf_counter()
            ways[name][0](pipe, tensor)
            seconds[name].append(pipe.recv() - started)
        rows.append({"bytes": nbytes} | {name: 1e3 * statistics.median(s) for name, s in seconds.items()})
    return rows


def _timed_receiver(pipe: Connection, ways: dict[str, Way], sizes: list[int], repeats: int) -> None:
    for name in [*ways] * repeats * len(sizes):
        tensor = ways[name][1](pipe)
        assert tensor[-1] == 1
        arrived = time.perf_counter()
        del tensor
        pipe.send(arrived)


def time_transfers(ways: dict[str, Way], mask: str, sizes: list[int], repeats: int) -> list[dict]:
    """Median milliseconds from the send until the receiver has read the last byte. Both have `mask`."""
    return _converse([_timed_sender, _timed_receiver], (mask, mask), ways, sizes, repeats)[0]
