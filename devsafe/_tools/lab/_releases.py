"""Other releases of packages, each in a folder of its own in the user's cache."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from devsafe._core._errors import DevsafeError
from devsafe._tools.lab._status import StatusLine


class ReleaseError(DevsafeError):
    """A release could not be installed."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the kernel's stack, which has no part in the fault."""
        return [f"ReleaseError: {self}"]


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devsafe", "releases")


def release_folder(release: str) -> Path:
    """The folder that holds `release`, such as "tensordict==0.9.1", without its dependencies.

    The first call downloads it with pip, and raises ReleaseError if that fails.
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
            raise ReleaseError(
                f"pip could not install {release}, so nothing that needs it can run. Check the version, and that "
                f"pip reaches its index, which it must do once. Then run this again. pip said:\n{done.stderr}"
            )
        try:
            partial.rename(target)
        except OSError:
            if not target.exists():  # otherwise another process was quicker
                raise
    return target
