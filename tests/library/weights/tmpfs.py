"""Runs a program whose shared-memory folder is small or read-only.

The folder is a real tmpfs where this user may have a mount namespace. Ubuntu 24.04 and Docker forbid that, so
there the tmpfs' rules are imposed on the folder.
"""

import contextlib
import ctypes
import errno
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.processes import run

NEW_USERS, NEW_MOUNTS = 0x10000000, 0x20000  # CLONE_NEWUSER and CLONE_NEWNS
linux = pytest.mark.skipif(sys.platform != "linux", reason="tmpfs and /proc are Linux's")


@functools.cache
def can_mount():
    command = "unshare -rm mount -t tmpfs tmpfs /dev/shm"
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


def run_in_tmpfs(source, mebibytes=64, read_only=False):
    """The folder is the one that DEVSAFE_SHM_DIR names."""
    way = "mount" if can_mount() else "impose"
    run("-c", f"import {__name__} as tmpfs; tmpfs.{way}({mebibytes}, {read_only})\n{source}")


def mount(mebibytes, read_only):
    """As `unshare -rm` would, but in this process, which has imported torch already."""
    user, group = os.getuid(), os.getgid()
    assert ctypes.CDLL(None).unshare(NEW_USERS | NEW_MOUNTS) == 0
    for name, line in ("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1"):
        Path("/proc/self", name).write_text(line)
    options = f"size={mebibytes}m,{'ro' if read_only else 'rw'}"
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", options, "tmpfs", os.environ["DEVSAFE_SHM_DIR"]], check=True
    )


def impose(mebibytes, read_only):
    folder, root, real_open = os.environ["DEVSAFE_SHM_DIR"], psutil.Process(), os.open

    def disk_usage(path):
        used = _bytes_used(folder, [root, *root.children(recursive=True)])
        return SimpleNamespace(used=used, free=mebibytes * 2**20 - used)

    def refusing_open(path, flags, *arguments, **options):
        if flags & os.O_CREAT and str(path).startswith(folder):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        return real_open(path, flags, *arguments, **options)

    shutil.disk_usage = disk_usage
    if read_only:
        os.open = refusing_open


def _bytes_used(folder, processes):
    """A file that has been removed still counts while it is open. Python's mappings keep theirs open."""
    paths = list(Path(folder).iterdir())
    for process in processes:
        with contextlib.suppress(OSError):
            paths += Path(f"/proc/{process.pid}/fd").iterdir()
    blocks = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if os.path.realpath(path).startswith(folder):
                blocks[path.stat().st_ino] = path.stat().st_blocks
    return 512 * sum(blocks.values())
