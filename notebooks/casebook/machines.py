"""The machine of an experiment: a simulated one, or with `hardware = True` the reader's own."""

import functools
import itertools
import shlex
from typing import NamedTuple

from casebook.experiments import run
from casebook.kernel import SetupError


class Machine(NamedTuple):
    options: str | None  # for `run(..., machine=)`
    backend: str  # "cuda", "npu" or "mps"
    gpus: int
    label: str  # for a verdict or a figure's note: "simulated with --platform wsl2", "measured on ..."
    is_readers: bool

    def expects(self, reproduced: bool) -> bool | None:
        """For `verdict(..., expected=)`. What the reader's own machine does is not known in advance."""
        return None if self.is_readers else reproduced


def choose(options: str, *, hardware: bool = False) -> Machine:
    """The machine that `devsafe sim OPTIONS` simulates, or the reader's own if `hardware` is set."""
    if hardware:
        return _readers()
    words = shlex.split(options.replace("=", " "))
    given = dict(itertools.pairwise(words))
    backend = given.get("--backend", "cuda")
    gpus = 1 if backend == "mps" else int(given.get("--devices", 2))
    return Machine(options, backend, gpus, f"simulated with {options}", is_readers=False)


def use_here(device: str, *, hardware: bool = False) -> tuple[Machine, str]:
    """Give this very process a machine that has `device`. On the reader's own, its first GPU may stand in."""
    import devsafe.sim

    backend, _, number = device.partition(":")
    index = int(number or 0)
    machine = choose(f"--backend {backend} --devices {max(4, index + 1)}", hardware=hardware)
    if not hardware:
        try:
            devsafe.sim.install(backend, devices=machine.gpus)
        except RuntimeError as error:  # such as a kernel that has another machine already
            raise SetupError(error) from None
    return machine, f"{machine.backend}:{index if index < machine.gpus else 0}"


@functools.cache
def _readers() -> Machine:
    machine = run(_describe_this_machine)
    if machine is None:
        raise SetupError(
            "hardware is True, but torch finds no GPU here. Set it to False for a simulated one."
        )
    return machine


def _describe_this_machine() -> Machine | None:
    import platform

    import torch

    import devsafe.sim

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return None
    module = torch.get_device_module(accelerator.type)
    name = module.get_device_name(0) if hasattr(module, "get_device_name") else accelerator.type
    try:
        devsafe.sim.stats()
    except RuntimeError:
        label = f"measured on {name}, {platform.system()} {platform.release()}"
    else:
        label = "simulated by the `devsafe sim` around this notebook"
    return Machine(None, accelerator.type, module.device_count(), label, is_readers=True)
