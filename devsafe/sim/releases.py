"""The releases of torch whose internals the simulator is known to fit."""

OLDEST, NEWEST = (2, 9), (2, 16)


def misfit() -> str | None:
    """Why the simulator cannot run on this torch. Outside the range it could crash, or be silently wrong."""
    import torch

    major, minor = torch.__version__.split(".")[:2]
    if OLDEST <= (int(major), int(minor)) <= NEWEST:
        return None
    oldest, newest = ("{}.{}".format(*release) for release in (OLDEST, NEWEST))
    return (
        f"The simulator runs on torch {oldest} to {newest} and this is {torch.__version__}, "
        f'so use an environment with `pip install "torch>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}"`.'
    )
