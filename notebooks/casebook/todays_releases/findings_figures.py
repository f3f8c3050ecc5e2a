"""The figures of notebook 07."""

from collections.abc import Mapping, Sequence

from casebook.figures import BUG, FIX, OTHER, REFERENCE, UPSTREAM, arrow, box, canvas, figure


def three_slips() -> None:
    """The mechanisms that recur."""
    gpu, stream, name = figure(
        "Three kinds of mistake account for all but two of the findings", columns=3, figsize=(11.5, 3.3)
    )
    for ax in gpu, stream, name:
        canvas(ax, 4, 3)

    gpu.set_title("A. The host does not wait for the right GPU")
    box(gpu, 1, 0.5, "GPU 0, current:\nidle", REFERENCE, (1.7, 0.8))
    box(gpu, 3, 0.5, "GPU 1:\nstill copying", OTHER, (1.7, 0.8))
    box(gpu, 1, 2.4, "synchronize()\nreturns at once", REFERENCE, (1.7, 0.8))
    box(gpu, 3, 2.4, "the host reads\nan old buffer", BUG, (1.7, 0.8))
    arrow(gpu, (1, 2), (1, 0.9), REFERENCE)
    arrow(gpu, (1.85, 2.4), (2.15, 2.4), REFERENCE)
    arrow(gpu, (3, 0.9), (3, 2), BUG, linestyle=":")
    gpu.text(3.1, 1.45, "too late", color=BUG, va="center")

    stream.set_title("B. One stream does not wait for another")
    box(stream, 1.7, 0.5, "one stream:\nstill writing a tensor", OTHER, (2.8, 0.8))
    box(stream, 2.5, 2.4, "another stream:\nalready reading it", BUG, (2.4, 0.8))
    arrow(stream, (3.1, 0.9), (1.3, 2), BUG, linestyle=":")
    stream.text(2.4, 1.55, "no wait_stream", color=BUG, va="center")

    name.set_title("C. The device's name has no index")
    box(name, 1, 0.5, "GPU 0:\nanother rank's", BUG, (1.7, 0.8))
    box(name, 3, 0.5, "GPU 1, current:\nholds the model", REFERENCE, (1.7, 0.8))
    box(name, 2, 2.4, 'safetensors, given\ndevice="cuda"', REFERENCE, (2.4, 0.8))
    arrow(name, (2, 2), (1, 0.9), BUG)
    name.text(1.7, 1.45, "weights", color=BUG, va="center")


def learning(title: str, curves: Mapping[str, Sequence[float]], note: str) -> None:
    """The curves are the reference, the control, the remedy, and then the faulty runs."""
    ax = figure(title, note=note, figsize=(9.5, 4))
    styles = [
        {"color": REFERENCE, "linewidth": 7, "alpha": 0.25},
        {"color": UPSTREAM},
        {"color": FIX, "marker": "o", "markersize": 4, "linestyle": ""},
        {"color": BUG, "linewidth": 2},
        {"color": BUG, "dashes": (3, 2)},
    ]
    for (name, curve), style in zip(curves.items(), styles, strict=False):
        ax.plot(range(1, len(curve) + 1), curve, label=name, **style)
    ax.set(xlabel="PPO round", ylabel="episode length (steps upright)", ylim=(0, None))
    ax.locator_params(axis="x", integer=True)
    ax.legend(loc="upper left")
