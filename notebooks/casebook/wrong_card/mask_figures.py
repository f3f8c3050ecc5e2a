"""The drawings of notebook 02."""

import textwrap
from typing import Any

from casebook.figures import BUG, FIX, REFERENCE, arrow, box, canvas, figure
from casebook.wrong_card.masked_pairs import GPUS, gpus_in

_FAINT = "#bbbbbb"
_TITLES = {
    "right": "The receiver's label names the place that holds the bytes",
    "mislabelled": "The index travels unchanged, and names another GPU in the receiver",
    "wrong values": "The receiver has other values than were sent",
    "failed": "The index travels unchanged, and the receiver cannot open the handle with it",
    "refused": "The receiver cannot see the GPU, and is told so",
}


def draw_masks(seen: dict[str, Any]) -> None:
    """Each process's names for the GPUs, and where the tensor of one hand_over went."""
    note = "Simulated. A line joins a process's name for a GPU to that GPU."
    ax = figure(_TITLES[seen["outcome"]], note=note, figsize=(9, 3.8))
    canvas(ax, GPUS + 1.6, 5.3)
    colour = FIX if seen["outcome"] in ("right", "refused") else BUG
    ax.text(0, 2.5, "physical GPUs", va="center")
    for gpu in range(GPUS):
        text, edge = f"GPU {gpu}", _FAINT
        if gpu == seen["sent from GPU"]:
            text, edge = f"{text}\nholds the bytes", REFERENCE
        if gpu == seen.get("tensor * 2 is on GPU"):
            text, edge = f"{text}\ngets tensor * 2", colour
        box(ax, gpu + 2, 2.5, text, edge, (0.85, 1.1))
    _draw_names(ax, "sender", seen["sender's mask"], seen["sent as"], REFERENCE, y=0.5)
    _draw_names(ax, "receiver", seen["receiver's mask"], seen.get("received as"), colour, y=4.5)
    if "error" in seen:
        ax.text(1.6, 5.2, textwrap.shorten(seen["error"], 80, placeholder=" ..."), color=colour, va="center")


def _draw_names(ax: Any, role: str, mask: str, label: str | None, colour: str, y: float) -> None:
    ax.text(0, y, f"{role}\nCUDA_VISIBLE_DEVICES={mask}", va="center", fontsize=9)
    towards_gpus = 1 if role == "sender" else -1
    for index, gpu in enumerate(gpus_in(mask)):
        text, edge = f"cuda:{index}", _FAINT
        if text == label:
            text, edge = f"{text}\nthe tensor's label", colour
        box(ax, index + 2, y, text, edge, (0.85, 0.8))
        arrow(ax, (index + 2, y + 0.4 * towards_gpus), (gpu + 2, 2.5 - 0.55 * towards_gpus), edge)


def draw_grid(ax: Any, rows: list[dict[str, Any]]) -> None:
    """One square for each pair of masks."""
    senders = list(dict.fromkeys(row["sender's mask"] for row in rows))
    receivers = list(dict.fromkeys(row["receiver's mask"] for row in rows))
    for row in rows:
        text, colour = _square(row)
        x, y = receivers.index(row["receiver's mask"]), senders.index(row["sender's mask"])
        box(ax, x, y, text, colour, (0.92, 0.88), fontsize=8)
    ax.set(xlim=(-0.5, len(receivers) - 0.5), ylim=(len(senders) - 0.5, -0.5), frame_on=False)
    ax.set_xticks(range(len(receivers)), receivers)
    ax.set_yticks(range(len(senders)), senders)
    ax.set(xlabel="receiver's mask", ylabel="sender's mask")
    ax.grid(False)
    ax.label_outer()


def _square(row: dict[str, Any]) -> tuple[str, str]:
    match row["outcome"]:
        case "right":
            return "right", FIX
        case "mislabelled":
            return f"is on {row['is on GPU']},\nnames {row['that means GPU']}", BUG
        case "refused":
            return "is told:\nGPU is\nhidden", _FAINT
        case "failed" if "peer access" in row["error"]:
            return "error:\nno peer\naccess", REFERENCE
        case "failed":
            return "error:\nno such\nindex", REFERENCE
        case outcome:
            return outcome, BUG
