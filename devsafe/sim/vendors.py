"""The vendor's software outside torch. A program may reach for it before it imports torch."""

import os

from devsafe.sim.cuda import nvml
from devsafe.sim.model.machine import Machine
from devsafe.sim.npu import ascend


def install(machine: Machine) -> None:
    if machine.spec.backend == "cuda":
        nvml.install(machine)
    elif machine.spec.backend == "npu":
        ascend.install()
    # By default transformers downloads compiled kernels for the GPU that it sees.
    os.environ.setdefault("USE_HUB_KERNELS", "0")


def join() -> None:
    """Called in a child process that looks for pynvml or torch_npu."""
    from devsafe import sim

    if sim._driver is None and (machine := Machine.inherited(os.environ)):
        install(machine)
