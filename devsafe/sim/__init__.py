"""A `cuda`, `npu` or `mps` machine with real values and real failure modes, on a CPU.

model/ does not import torch. adapter.py puts it underneath torch.
"""

import os
import sys
from typing import TYPE_CHECKING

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
    """Give this process, and those that it starts, `devices` simulated cards with `memory` each.

    `platform` decides how IPC behaves. `late` is the share of copies and kernels that finish only when they
    are waited for: all, unless `devsafe sim` or `devsafe check` has said otherwise. `seed` picks which.
    `context` is the memory that a process takes on each card that it uses.
    A process has one machine: calling again with the same arguments does nothing.
    """
    if late is None:
        late = _driver.spec.late if _driver else 1.0
    spec = Spec.of(backend, devices, memory, platform, peer_access, late, seed, context)
    if _driver is None:
        inherited = Machine.inherited(os.environ)
        _attach(inherited if inherited and inherited.spec == spec else Machine.create(spec))
    elif _driver.spec != spec:
        raise RuntimeError(
            f"This process already simulates {_driver.spec}, and cannot change to {spec}. "
            "Restart it (in a notebook, the kernel), or use `devsafe sim -- COMMAND` for the other machine."
        )


def stats() -> list[CardStats]:
    """Bytes now and at peak, copies and waits of each physical card, over all processes of the run."""
    machine = _installed().machine
    return [machine.stats(card) for card in range(machine.spec.devices)]


def card_of(tensor: "torch.Tensor") -> int | None:
    """The physical card that holds `tensor`, whatever its label says. None for host memory."""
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
