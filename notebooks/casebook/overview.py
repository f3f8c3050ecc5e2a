"""For notebook 00: where the five bugs lie in a post-training job."""

from typing import Any

from casebook.figures import BUG, FIX, REFERENCE, arrow, box, canvas, figure


def draw_five_bugs() -> None:
    title = "Five bugs, each where a tensor crosses from one memory or process to another"
    ax = figure(title, note="Under each bug, in blue, is the call that fixes it.", figsize=(10, 4.6))
    canvas(ax, 11, 6.4)
    ax.set_ylim(top=1.6)
    box(ax, 0.7, 3.2, "checkpoint\non disk", REFERENCE, (1.3, 1.9), fontsize=10)
    box(ax, 4.4, 3.2, "trainer ranks,\non GPUs", REFERENCE, (2, 1.9), fontsize=10)
    box(ax, 9.9, 3.2, "rollout workers,\non GPUs", REFERENCE, (2, 1.9), fontsize=10)
    box(ax, 7.15, 5.9, "controller or client, on the host", REFERENCE, (7.5, 0.8), fontsize=10)

    _bug(ax, (1.35, 3.2), (3.4, 3.2), (2.37, 2.7), "5. every rank\nloads onto GPU 0", "load")
    _bug(ax, (5.4, 2.6), (8.9, 2.6), (7.15, 2.1), "1. weights arrive as zeros", "publish")
    _bug(ax, (5.4, 3.8), (8.9, 3.8), (7.15, 3.3), "2. a tensor names the wrong GPU", "share")
    _bug(ax, (4.4, 5.5), (4.4, 4.15), (3.3, 4.95), "3. part of the batch\nstays on the host", "move")
    _bug(ax, (9.9, 4.15), (9.9, 5.5), (8.6, 4.95), "4. results are read\nbefore they have arrived", "move")


def _bug(ax: Any, start: Any, end: Any, place: tuple[float, float], symptom: str, fix: str) -> None:
    arrow(ax, start, end, BUG, linewidth=2, mutation_scale=16)
    ax.text(*place, symptom, color=BUG, ha="center", va="bottom")
    ax.text(place[0], place[1] + 0.08, fix, color=FIX, ha="center", va="top", family="monospace")
