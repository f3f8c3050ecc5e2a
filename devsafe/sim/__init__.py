"""A `cuda`, `npu` or `mps` machine with real values and real failure modes, on a CPU.

model/ does not import torch. adapter.py puts it underneath torch.
"""

import os
import sys
from typing import TYPE_CHECKING

from devsafe.sim.model import masks
from devsafe.sim.model.machine import CardStats, Machine, Spec
from devsafe.sim.releases import misfit

if TYPE_CHECKING:
    import torch

    from devsafe.sim.runtime.driver import Driver

__all__ = ["CardStats", "card_of", "install", "stats"]

_driver: "Driver | None" = None
_installing = False


def install(
    backend: str = "cuda",
    *,
    devices: int = 2,
    memory: int | str = "16GiB",
    platform: str = "linux",
    peer_access: bool = True,
    late: float | None = None,
    seed: int = 0,
    context: int | str = 0,
) -> None:
    """Give this process, and those that it starts, simulated GPUs.

    Call it before any GPU work, or run the program under `devsafe sim`. A process has one machine, so a second
    call with the same arguments does nothing. The first use compiles the simulator, which takes about 30 s.
    In a notebook, it drops a `CUDA_VISIBLE_DEVICES` that Jupyter was started with, as that names real GPUs.

    Args:
        backend: "cuda", "npu" or "mps". An "mps" machine has one GPU.
        devices: the number of GPUs, from 1 to 16.
        memory: the capacity of each, in bytes or as in "2GiB". Only what is used takes host memory.
        platform: how IPC and pinned memory behave: as on "linux", on "wsl2" or in a "container".
        peer_access: whether one GPU can map another's memory.
        late: the fraction of GPU work that is delayed until something waits for it, from 0 to 1. The default
            is 1, or what `devsafe sim` or `devsafe check` was given.
        seed: picks which work is delayed, when `late` is below 1.
        context: the memory that a process takes on each GPU that it uses, as in "500MiB".

    Raises:
        ValueError: an argument is out of range.
        RuntimeError: the process has another simulated machine or already uses a real GPU; this is not Linux
            or a supported torch; or the simulator cannot be compiled.

    Example:
        >>> import torch, devsafe.sim
        >>> devsafe.sim.install("cuda", devices=2)
        >>> scores = torch.tensor([7, 8, 9], device="cuda:1").to("cpu", non_blocking=True)
        >>> scores.tolist() == [7, 8, 9]  # read too early
        False
        >>> torch.cuda.synchronize(1)
        >>> scores.tolist()
        [7, 8, 9]
    """
    if late is None:
        late = _driver.spec.late if _driver else 1.0
    spec = Spec.of(backend, devices, memory, platform, peer_access, late, seed, context)
    if _driver is None:
        inherited = Machine.inherited(os.environ)
        if inherited and inherited.spec == spec:
            _attach(inherited)
        else:
            if "ipykernel" in sys.modules:  # A mask that Jupyter was started with is about real GPUs.
                masks.remove(os.environ, only_inherited=True)
            _attach(Machine.create(spec))
    elif _driver.spec != spec:
        raise RuntimeError(
            f"This process already simulates {_driver.spec}, and cannot change to {spec}. "
            "Restart it (in a notebook, the kernel), or use `devsafe sim -- COMMAND` for the other machine."
        )


def stats() -> list[CardStats]:
    """Report each simulated GPU's memory, copies and waits, over all processes of the run.

    Returns:
        A `CardStats` for each physical GPU, whatever `CUDA_VISIBLE_DEVICES` hides or reorders.

    Raises:
        RuntimeError: no simulator is installed.

    Example:
        >>> import torch, devsafe.sim
        >>> before = devsafe.sim.stats()
        >>> batch = torch.ones(3).to("cuda:1")
        >>> [now.uploads - then.uploads for now, then in zip(devsafe.sim.stats(), before)]
        [0, 1]
    """
    machine = _installed().machine
    return [machine.stats(card) for card in range(machine.spec.devices)]


def card_of(tensor: "torch.Tensor") -> int | None:
    """Find the physical GPU that holds a tensor, whatever its `.device` says.

    Args:
        tensor: any tensor of this process.

    Returns:
        The GPU's position in `stats()`, or None if the tensor is in host memory.

    Raises:
        RuntimeError: no simulator is installed.

    Example:
        >>> import torch, devsafe.sim
        >>> devsafe.sim.card_of(torch.ones(3, device="cuda:1"))
        1
        >>> devsafe.sim.card_of(torch.ones(3)) is None
        True
    """
    card = _installed().native.sim_card(tensor.untyped_storage()._cdata)
    return card if card >= 0 else None


def _installed() -> "Driver":
    import torch  # noqa: F401  (a child joins its machine when it imports torch)

    if _driver is None:
        raise RuntimeError(
            "No simulator is installed. Call devsafe.sim.install(), or use `devsafe sim -- COMMAND`."
        )
    return _driver


def _attach(machine: Machine) -> None:
    global _driver, _installing
    _installing = True  # importing torch calls _join
    try:
        if reason := misfit():
            raise RuntimeError(reason)
        from devsafe.sim.adapter import attach

        _driver = attach(machine)
    finally:
        _installing = False
    machine.advertise(os.environ)


def _join() -> None:
    """Called in a child process once it has imported torch."""
    if _driver is None and not _installing and (machine := Machine.inherited(os.environ)):
        if reason := misfit():
            sys.exit(f"devsafe: {reason}")  # a traceback through `import torch` would bury it
        _attach(machine)
