"""Other releases of packages, each in a folder of its own in the user's cache."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from devsafe._tools.lab._status import StatusLine


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devsafe", "releases")


def release_folder(release: str) -> Path:
    """The folder that holds `release`, such as "tensordict==0.9.1", without its dependencies.

    The first call downloads it with pip.
    """
    if not re.fullmatch(r"\w[\w.-]*==\w[\w.+!-]*", release):
        raise ValueError(f"{release!r} is not a release. Write PACKAGE==VERSION, such as tensordict==0.9.1.")
    target = cache() / f"{release.replace('==', '-')}-{sys.implementation.cache_tag}"
    if target.exists():
        return target
    cache().mkdir(parents=True, exist_ok=True)
    # Renamed into place, so an interrupted install is never mistaken for a whole one.
    with tempfile.TemporaryDirectory(dir=cache()) as scratch:
        partial = Path(scratch, "release")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        pip.append("--ignore-requires-python")  # A release may be wanted only for reading.
        status = StatusLine()
        status.show(f"Downloading {release}, which is needed only once.")
        try:
            done = subprocess.run([*pip, "--target", str(partial), release], capture_output=True, text=True)
        finally:
            status.clear()
        if done.returncode:
            raise RuntimeError(f"pip could not install {release}. It needs the network once.\n{done.stderr}")
        try:
            partial.rename(target)
        except OSError:
            if not target.exists():  # otherwise another process was quicker
                raise
    return target
