"""The files of data/hardware: what ran, on which code and on what kind of machine, but not on whose."""

import contextlib
import datetime
import getpass
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

import devsafe
from devsafe._tools.verify.rig import Rig

_FORMAT = 1
_PACKAGE = Path(devsafe.__file__).parent
# A path may hold spaces, so all that follows its start goes, up to a closing quote.
_PATH = re.compile(r"""(?<![\w/])(?:[A-Za-z]:[\\/]|\\\\|~?/(?=[\w.]))[^'"]*""")
_UUID = re.compile(r"(?:GPU-|MIG-)[0-9a-f-]+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")


def write(path: str | Path, command: str, machine: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    result = {
        "format": _FORMAT,
        "command": command,
        "date": datetime.date.today().isoformat(),
        "commit": commit(),
        "machine": machine,
        "rows": rows,
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(result, indent=1) + "\n")


def machine(rig: Rig) -> dict[str, Any]:
    accelerator = None
    if rig.count:
        accelerator = rig.backend
        if hasattr(rig.api, "get_device_name"):
            accelerator = rig.api.get_device_name(0)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "platform": rig.platform,
        "cores": os.cpu_count(),
        "backend": rig.backend,
        "accelerator": accelerator,
        "cards": rig.count,
        "cuda": (torch.version.cuda or torch.version.hip) if rig.kind == "cuda" else None,
        "driver": nvidia_driver() if rig.backend == "cuda" else None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "devsafe": devsafe.__version__,
    }


def nvidia_driver() -> str | None:
    """Its version, on which device handles depend under WSL2. None if nvidia-smi does not tell."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        out = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30).stdout
        if version := re.match(r"\d+(\.\d+)+", out):
            return version[0]
    return None


def commit() -> str | None:
    """The commit of this devsafe, with "-dirty" if its code was changed. None if nothing tells."""
    if stated := os.environ.get("DEVSAFE_COMMIT"):
        return stated
    with contextlib.suppress(OSError):
        return (_PACKAGE / "_data" / "commit").read_text().strip()
    # Without this, git would answer for any repository that an environment happens to lie in.
    if not (_PACKAGE.parent / ".git").exists():
        return None
    try:
        changed = _git("status", "--porcelain", "--", "devsafe", "tests", "benchmarks")
        return _git("rev-parse", "HEAD") + ("-dirty" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def _git(*arguments: str) -> str:
    command = ["git", "-C", str(_PACKAGE.parent), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def impersonal(message: str) -> str:
    """The first line of `message`, without paths, addresses, or the names of the user, host and GPUs."""
    line = message.strip().partition("\n")[0]
    for pattern, instead in ((_PATH, "<path>"), (_UUID, "<card>"), (_ADDRESS, "<address>")):
        line = pattern.sub(instead, line)
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(OSError, KeyError, ImportError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        line = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", line, flags=re.IGNORECASE)
    return line[:400]
