"""Older releases of other packages, installed side by side."""

import subprocess
import sys
import tempfile
from pathlib import Path

from casebook.folders import RELEASES


def installed(requirement: str) -> Path:
    """The folder that holds `requirement`, such as "tensordict==0.9.1". The first call downloads it."""
    target = RELEASES / f"{requirement.replace('==', '-')}-{sys.implementation.cache_tag}"
    if target.exists():
        return target
    RELEASES.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so an interrupted install is never mistaken for a whole one.
    with tempfile.TemporaryDirectory(dir=RELEASES) as scratch:
        partial = Path(scratch, "release")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        done = subprocess.run([*pip, "--target", str(partial), requirement], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                f"pip could not install {requirement}. It needs the network once.\n{done.stderr}"
            )
        try:
            partial.rename(target)
        except OSError:
            if not target.exists():  # otherwise another process was quicker
                raise
    return target
