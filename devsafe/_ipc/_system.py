"""What differs between Linux, macOS and Windows: file locks, waking a sleeper, reserving pages, and forks."""

import contextlib
import ctypes
import errno
import io
import os
import platform
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import Any

if sys.platform == "win32":
    import msvcrt

    # The temporary folder is private to its user. O_SHORT_LIVED keeps a file in the cache, off the disk.
    USER, _FLAGS = 0, os.O_RDWR | os.O_BINARY | os.O_NOINHERIT | os.O_SHORT_LIVED
    _kernel = ctypes.WinDLL("kernel32")

    # Windows enforces its locks, so they are on a byte past any data.
    _LOCKED_BYTE = 2**43
    _NO_WAIT, _EXCLUSIVE = 1, 2

    def _overlapped() -> ctypes.Array[ctypes.c_uint64]:
        return (ctypes.c_uint64 * 4)(0, 0, _LOCKED_BYTE, 0)

    def try_lock(file: io.FileIO, *, exclusive: bool) -> bool:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        flags = _NO_WAIT | _EXCLUSIVE if exclusive else _NO_WAIT
        return bool(_kernel.LockFileEx(handle, flags, 0, 1, 0, _overlapped()))

    def unlock(file: io.FileIO) -> None:
        # Unlike flock's, a lock that has been taken twice must be released twice.
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        while _kernel.UnlockFileEx(handle, 0, 1, 0, _overlapped()):
            pass

else:
    import fcntl

    USER, _FLAGS = os.geteuid(), os.O_RDWR | os.O_NOFOLLOW

    def try_lock(file: io.FileIO, *, exclusive: bool) -> bool:
        try:
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(file: io.FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)


_FUTEX = None
if sys.platform == "linux":
    _FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221}.get(platform.machine())
    _libc = ctypes.CDLL(None)
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _syscall = _libc.syscall
    _syscall.argtypes = [ctypes.c_long, ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_void_p]


def default_folder() -> str:
    if sys.platform == "linux" and os.path.isdir("/dev/shm"):
        return "/dev/shm"
    if sys.platform == "darwin":
        # The temporary folder loses its files after three days, even in the middle of a run.
        with contextlib.suppress(OSError):
            os.makedirs(caches := os.path.expanduser("~/Library/Caches/devsafe"), 0o700, exist_ok=True)
            return caches
    return tempfile.gettempdir()


def create_file(path: str) -> io.FileIO:
    """A new file that only this user can open."""
    return io.FileIO(path, "r+", opener=lambda *_: os.open(path, _FLAGS | os.O_CREAT | os.O_EXCL, 0o600))


def open_file(path: str) -> io.FileIO:
    file = io.FileIO(path, "r+", opener=lambda *_: os.open(path, _FLAGS))
    if os.fstat(file.fileno()).st_uid != USER:
        file.close()
        raise PermissionError(errno.EACCES, "It belongs to another user", path)
    return file


def reopen(file: io.FileIO, path: str) -> io.FileIO:
    """The same file, with locks of its own. Only Linux can do that once `path` has been removed."""
    if sys.platform == "linux" and not os.path.exists(path):
        return io.FileIO(f"/proc/self/fd/{file.fileno()}", "r+")
    return open_file(path)


def reserve(file: io.FileIO, nbytes: int, start: int = 0) -> None:
    """Claim `nbytes` from `start` on. Merely sizing the file succeeds, and the first write is then a bus error."""
    file.truncate(start + nbytes)
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), start, nbytes)
    else:
        file.seek(start)
        zeros = bytes(2**20)
        while nbytes:
            nbytes -= file.write(zeros[:nbytes])


def populate(address: int, nbytes: int) -> None:
    """Map every page at once, where the kernel can. A fault for each would cost three times the copy."""
    if sys.platform == "linux":
        populate_write = 23
        _libc.madvise(address, nbytes, populate_write)


def sleep_on(address: int, seen: int, seconds: float) -> None:
    """Sleep, unless the counter at `address` has left `seen`. May return early."""
    if sys.platform == "linux" and _FUTEX is not None:
        timespec = (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))
        _syscall(_FUTEX, address, 0, seen & 0xFFFFFFFF, timespec)
    else:
        time.sleep(min(seconds, 0.002))


def wake(address: int) -> None:
    if sys.platform == "linux" and _FUTEX is not None:
        _syscall(_FUTEX, address, 1, 2**31 - 1, None)


_fork_methods: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def after_fork(action: Any) -> None:
    """Call `action` in each forked child. If it is a method, its object is not kept alive for that."""
    if hasattr(action, "__self__"):
        _fork_methods[action.__self__] = action.__func__
    elif sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def _call_fork_methods() -> None:
    for owner, method in list(_fork_methods.items()):
        method(owner)


after_fork(_call_fork_methods)
