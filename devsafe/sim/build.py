"""Compiles the native code, once per torch build, into the user's cache."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from devsafe.sim.releases import misfit

SOURCES = Path(__file__).with_name("native")
INSTALL = (
    "Install one (Debian or Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`; "
    "conda: `conda install cxx-compiler`), or name it in CXX."
)


def library() -> Path:
    """The path of the compiled simulator, which this process has proved that it can load."""
    if reason := misfit():
        raise RuntimeError(reason)
    digest = hashlib.sha256(f"{torch.version.git_version} {platform.machine()}".encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devsafe")
    target = cache / f"sim-{torch.__version__}-{digest.hexdigest()[:12]}.so"
    # Environments share the cache, and one may be unable to load what another's compiler made.
    if _load_error(target) is None:
        return target
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = os.open(target.with_suffix(".lock"), os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise RuntimeError(
            f"The simulator cannot write its cache: {error}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _load_error(target) is not None:  # a process that held the lock may have built it
            target.unlink(missing_ok=True)
            _compile(target)
    finally:
        os.close(lock)
    return target


def _load_error(path: Path) -> OSError | None:
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        return error
    return None


def _compiler() -> list[str]:
    named = os.environ.get("CXX")
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX is {named!r}, which does not exist" if named else "none was found"
    raise RuntimeError(f"The simulator needs a C++ compiler, once, and {missing}. {INSTALL}")


def _compile(target: Path) -> None:
    root = Path(torch.__file__).parent
    partial = target.with_suffix(f".{os.getpid()}.partial")
    compiler = _compiler()
    command = [
        *compiler,
        "-std=c++20",
        "-O1",
        "-DNDEBUG",
        "-shared",
        "-fPIC",
        "-w",
        f"-I{root / 'include'}",
    ]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", "-o", str(partial)]
    command += [str(SOURCES / "native.cpp"), f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    print(
        f"devsafe: compiling the simulator for torch {torch.__version__} (once)", file=sys.stderr, flush=True
    )
    try:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                f"The simulator did not compile against torch {torch.__version__}:\n{done.stderr[-4000:]}\n"
                f"It needs a C++20 compiler, such as GCC 11 or later. {INSTALL}"
            )
        if error := _load_error(partial):
            raise RuntimeError(
                f"{shutil.which(compiler[0])} compiled the simulator, but this process cannot load it: {error}\n"
                "If a symbol or a version is missing, the compiler is newer than the C++ library that torch loaded: "
                "name the system's own compiler, as in CXX=/usr/bin/g++. If the file cannot be mapped, its folder "
                "is mounted noexec: set XDG_CACHE_HOME to another."
            )
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        library()
    except RuntimeError as error:
        sys.exit(f"devsafe: {error}")
