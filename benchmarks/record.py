"""Writes a result file that says where its figures came from."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from devsafe._tools.verify import record

DATA = Path(__file__).parent.parent / "data"
HARDWARE = DATA / "hardware"
PACKAGES = ("torch", "safetensors", "tensordict", "torchrl", "accelerate", "transformers", "ray")


def machine(simulated: bool) -> dict[str, Any]:
    real_card = not simulated and torch.cuda.is_available()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "accelerator": torch.cuda.get_device_name() if real_card else "simulated" if simulated else None,
        "cuda": torch.version.cuda if real_card else None,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in PACKAGES if name in sys.modules},
    }


def is_hardware_folder(folder: Path) -> bool:
    return folder.resolve().is_relative_to(HARDWARE.resolve())


def save(path: str | Path, rows: list[dict[str, Any]], *, command: str, simulated: bool = False) -> None:
    """`simulated` is for a process that is not itself on the simulator, but measured others that were."""
    simulated = simulated or bool(os.environ.get("DEVSAFE_SIM"))
    if simulated and is_hardware_folder(Path(path).parent):
        raise ValueError(
            f"{path} would be a record of hardware, but this run was simulated. Write it elsewhere."
        )
    record.write(path, command, machine(simulated), rows)
