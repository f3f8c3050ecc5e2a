"""For notebook 02: sends tensors between processes that each have their own visibility mask."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import Tensor

import devsafe
from casebook.experiments import progress
from devsafe.sim import card_of, stats

Send = Callable[[Connection, Tensor], None]
Receive = Callable[[Connection], Tensor]

GPUS = 4
EVERY_GPU = "0,1,2,3"
VALUES = [1.0, 2.0, 3.0]
MIB = 2**20


def gpus_in(mask: str) -> list[int]:
    """The physical GPUs that a process with this mask calls cuda:0, cuda:1 and so on."""
    return [int(entry) for entry in mask.split(",")]


def _in_processes(*jobs: tuple[str, Callable[[], Any]]) -> list[Any]:
    """Call each function in a process with its mask, all at once, and give what they return."""
    # This process never starts the runtime, so each fork reads its own mask and need not import torch again.
    context = torch.multiprocessing.get_context("fork")
    processes, answers = [], []
    for mask, function in jobs:
        ours, theirs = context.Pipe(duplex=False)
        processes.append(context.Process(target=_under_mask, args=(mask, function, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        answers.append(ours)
    found = {}
    while waiting := [answer for answer in answers if answer not in found]:
        for answer in wait(waiting):
            try:
                found[answer] = answer.recv()
            except EOFError:
                sys.exit("A process failed with the error above.")
    for process in processes:
        process.join()
    return [found[answer] for answer in answers]


def _under_mask(mask: str, function: Callable[[], Any], answer: Connection) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    answer.send(function())


def _sender(pipe: Connection, send: Send, values: Tensor) -> dict[str, Any]:
    tensor = values.to(torch.device("cuda", torch.cuda.device_count() - 1))
    send(pipe, tensor)
    pipe.recv()  # an exporter has to outlive its receiver's use
    return {"sent as": str(tensor.device), "sent from GPU": card_of(tensor)}


def _receiver(pipe: Connection, receive: Receive) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="error", category=devsafe.StagingWarning):
            found = _whereabouts(receive(pipe))
    except torch.AcceleratorError as error:
        found = {"outcome": "failed", "error": str(error).splitlines()[0]}
    except (devsafe.DeviceResolutionError, devsafe.StagingWarning) as error:
        found = {"outcome": "refused", "error": str(error)}
    except Exception as error:
        if "Invalid device_uuid" not in str(error):  # SGLang's refusal has no class of its own.
            raise
        found = {"outcome": "refused", "error": str(error)}
    pipe.send("done")
    return found


def _whereabouts(tensor: Tensor) -> dict[str, Any]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"receive gave a {type(tensor).__name__}. It must give a tensor: open() a parcel.")
    named = card_of(torch.empty(1, device=tensor.device))
    outcome = "right" if named == card_of(tensor) else "mislabelled"
    if tensor.tolist() != VALUES:
        outcome = "wrong values"
    return {
        "outcome": outcome,
        "received as": str(tensor.device),
        "that means GPU": named,
        "is on GPU": card_of(tensor),
        "tensor * 2 is on GPU": card_of(tensor * 2),
        "values": tensor.tolist(),
    }


def hand_over(send: Send, receive: Receive, sender_mask: str, receiver_mask: str) -> dict[str, Any]:
    """What becomes of VALUES, sent from the last GPU of the sender's mask. A GPU is None for the host."""
    ours, theirs = Pipe()
    sent, received = _in_processes(
        (sender_mask, partial(_sender, ours, send, torch.tensor(VALUES))),
        (receiver_mask, partial(_receiver, theirs, receive)),
    )
    return {"sender's mask": sender_mask, "receiver's mask": receiver_mask} | sent | received


def hand_over_each(send: Send, receive: Receive, pairs: list[tuple[str, str]]) -> list[dict[str, Any]]:
    rows = []
    for number, masks in enumerate(pairs, 1):
        progress(f"pair {number} of {len(pairs)}")
        rows.append(hand_over(send, receive, *masks))
    return rows


def feed_an_engine(send: Send, receive: Receive, serve: Callable[..., Any], shard_mib: int) -> dict[str, Any]:
    """A trainer on each GPU sends a shard to one engine that sees all. Gives any error, and each GPU's counts."""
    pipes = [Pipe() for _ in range(GPUS)]
    shard = torch.ones(shard_mib * MIB, dtype=torch.uint8)
    trainers = [(str(gpu), partial(_sender, pipes[gpu][0], send, shard)) for gpu in range(GPUS)]
    engine = partial(_engine, [theirs for _, theirs in pipes], receive, serve)
    error = _in_processes(*trainers, (EVERY_GPU, engine))[-1]
    return {"error": error, "GPUs": stats()}


def _engine(pipes: list[Connection], receive: Receive, serve: Callable[..., Any]) -> str | None:
    error = None
    try:
        serve([receive(pipe) for pipe in pipes])
    except torch.OutOfMemoryError as refusal:
        error = str(refusal).splitlines()[0]
    for pipe in pipes:
        pipe.send("done")
    return error
