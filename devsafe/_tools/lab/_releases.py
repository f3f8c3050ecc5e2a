"""Other releases of packages, each in a folder of its own in the user's cache."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from devsafe._core._errors import DevsafeError
from devsafe._tools.lab import _family
from devsafe._tools.lab._status import StatusLine


class ReleaseError(DevsafeError):
    """Raised by `release_folder` when pip cannot install a release. A notebook shows it without a traceback.

    Example:
        >>> import os
        >>> from unittest import mock
        >>> from devsafe import lab
        >>> with mock.patch.dict(os.environ, PIP_NO_INDEX="1"):  # as with no network
        ...     try:
        ...         lab.release_folder("tensordict==99.0")
        ...     except lab.ReleaseError as error:
        ...         print(error)
        pip could not install tensordict==99.0, so nothing that needs it can run. ...
    """

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the kernel's stack, which has no part in the fault."""
        return [f"ReleaseError: {self}"]


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devsafe", "releases")


def release_folder(release: str) -> Path:
    """Give the folder that holds one release of a package, to put on `PYTHONPATH`.

    The first call installs the release with pip, without its dependencies, under
    `$XDG_CACHE_HOME/devsafe/releases`. An install that fails or is interrupted leaves nothing there.

    Args:
        release: `PACKAGE==VERSION`.

    Returns:
        The folder, which holds the package as `site-packages` would.

    Raises:
        ValueError: `release` is not of that form.
        ReleaseError: pip could not install it.

    Example:
        >>> from devsafe import lab
        >>> lab.release_folder("tensordict")  # "tensordict==0.9.1" would install that release
        Traceback (most recent call last):
        ValueError: 'tensordict' is not a release. Write PACKAGE==VERSION, such as tensordict==0.9.1.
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
        _install(release, partial)
        try:
            partial.rename(target)
        except OSError:
            if not target.exists():  # otherwise another process was quicker
                raise
    return target


def _install(release: str, folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command.append("--ignore-requires-python")  # A release may be wanted only for reading.
    command += ["--target", str(folder), release]
    # What an interrupted pip leaves is then removed too.
    env = {**os.environ, "TMPDIR": str(folder.parent)}
    status = StatusLine()
    status.show(f"Downloading {release}, which is needed only once.")
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as pip:
        try:
            said = pip.communicate()[0].decode(errors="replace")
        finally:
            _family.end(pip)
            status.clear()
    if pip.returncode:
        raise ReleaseError(
            f"pip could not install {release}, so nothing that needs it can run. Check the version, and that "
            f"pip reaches its index, which it must do once. Then run this again. pip said:\n{said}"
        )
