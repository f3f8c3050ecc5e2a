"""For notebook 01: one message to one spawned worker, and a drawing of what it does to the GPU's memory."""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

# torch's caching allocator cuts tensors of up to 1 MiB, in order, from segments of this size.
SEGMENT_KIB = 2048
TRAINERS_KIB = {
    "loss module": 512,
    "policy": 640,
    "critic": 768,
    "optimizer state": 896,
    "replay buffer": 1024,
}


def in_a_worker(function: Callable[[Any], Any], message: Any) -> Any:
    """Send `message` to a spawned process, and give `function(message)` from there, or the text of an error."""
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_work, args=(function, theirs), daemon=True)
    worker.start()
    theirs.close()
    try:
        ours.send(message)
    except RuntimeError as error:
        worker.terminate()
        return _first_line(error)
    else:
        return ours.recv()
    finally:
        ours.close()
        worker.join()


def _work(function: Callable[[Any], Any], pipe: Connection) -> None:
    try:
        answer = function(pipe.recv())
    except RuntimeError as error:
        answer = _first_line(error)
    pipe.send(answer)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).splitlines()[0]}"


def send_the_policy(send: Callable[[Any], Any], receive: Callable[[Any], Any], device: str) -> dict[str, Any]:
    """Fill a trainer's tensors with ones and send one of them. Gives each one's mean afterwards."""
    tensors = {name: torch.ones(kib * 1024 // 4, device=device) for name, kib in TRAINERS_KIB.items()}
    received = in_a_worker(receive, send(tensors["policy"]))
    if not isinstance(received, str):
        received = torch.tensor(received).mean().item()
    return {"worker": received} | {name: tensor.mean().item() for name, tensor in tensors.items()}


def draw_segments(means: dict[str, Any], label: str) -> None:
    from casebook.figures import BUG, REFERENCE, arrow, box, canvas, figure  # not in the workers

    def tensor(name: str, mean: float, x: float, y: float, width: float) -> None:
        text, colour = ("intact", REFERENCE) if mean == 1 else (f"mean {mean:g}", BUG)
        box(ax, x, y, f"{name}\n{'ZEROS' if mean == 0 else text}", colour, (width - 30, 0.8))

    damaged = [name for name in TRAINERS_KIB if means[name] != 1]
    title = "Sending the policy leaves the trainer's memory as it was"
    if damaged:
        title = f"One tensor is sent and {len(damaged)} are damaged: a handle covers a whole segment"
    note = f"Every tensor held ones. The values after the send are {label}. The places follow the allocator's rule."
    ax = figure(title, note=note, figsize=(9, 3.2))
    canvas(ax, 2 * SEGMENT_KIB + 700, 3.4)
    starts = [500, 600 + SEGMENT_KIB]
    for number, start in enumerate(starts, 1):
        box(ax, start + SEGMENT_KIB / 2, 1, "", "#cccccc", (SEGMENT_KIB + 30, 1.1))
        ax.text(start, 0.3, f"segment {number} (2 MiB)", fontsize=9, color=REFERENCE)
    ax.text(0, 1, "trainer's\nGPU", va="center")
    ax.text(0, 2.9, "worker", va="center")
    segment, used = 0, 0
    for name, kib in TRAINERS_KIB.items():
        if used + kib > SEGMENT_KIB:
            segment, used = segment + 1, 0
        x = starts[segment] + used + kib / 2
        used += kib
        tensor(name, means[name], x, 1, kib)
        if name == "policy":
            arrow(ax, (x, 1.4), (x, 2.5), REFERENCE)
            ax.text(x + 50, 2.05, "the only tensor that is sent", fontsize=9, va="center")
            if isinstance(means["worker"], str):
                box(ax, x, 2.9, means["worker"], BUG, (1900, 0.8), fontsize=8)
            else:
                tensor(name, means["worker"], x, 2.9, kib)
