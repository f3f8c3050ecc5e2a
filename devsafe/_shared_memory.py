"""Named shared memory whose owner's death is noticed. The library's only OS-specific calls are here.

A region is a mapped file that only its user can open. Its owner holds a lock on it, which the kernel drops
however the owner ends. Names are never reused, so a dead owner's files can be removed without coordination.
"""

import contextlib
import ctypes
import errno
import hashlib
import io
import mmap
import os
import platform
import re
import secrets
import shutil
import sys
import tempfile
import time
import weakref

import torch

from devsafe._errors import DevsafeError, PeerGoneError, SharedMemoryError

if sys.platform == "win32":
    import msvcrt

    # The temporary folder is private to its user. O_SHORT_LIVED keeps a file in the cache, off the disk.
    _USER, _FLAGS = 0, os.O_RDWR | os.O_BINARY | os.O_NOINHERIT | os.O_SHORT_LIVED
    _kernel = ctypes.WinDLL("kernel32")

    def _far_byte() -> ctypes.Array[ctypes.c_uint64]:
        # An OVERLAPPED whose offset is past any data, because Windows enforces its locks.
        return (ctypes.c_uint64 * 4)(0, 0, 2**62, 0)

    def _try_lock(fd: int, exclusive: bool) -> bool:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(fd))
        return bool(_kernel.LockFileEx(handle, 3 if exclusive else 1, 0, 1, 0, _far_byte()))

    def _unlock(fd: int) -> None:
        _kernel.UnlockFileEx(ctypes.c_void_p(msvcrt.get_osfhandle(fd)), 0, 1, 0, _far_byte())

else:
    import fcntl

    _USER, _FLAGS = os.geteuid(), os.O_RDWR | os.O_NOFOLLOW

    def _try_lock(fd: int, exclusive: bool) -> bool:
        try:
            fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)


_FUTEX = None
if sys.platform == "linux":
    _FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221}.get(platform.machine())
    _libc = ctypes.CDLL(None)
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _syscall = _libc.syscall
    _syscall.argtypes = [ctypes.c_long, ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_void_p]

_PREFIX = f"devsafe-{_USER}-"


def folder() -> str:
    default = "/dev/shm" if sys.platform == "linux" and os.path.isdir("/dev/shm") else tempfile.gettempdir()
    path = os.path.abspath(os.environ.get("DEVSAFE_SHM_DIR") or default)
    if not os.path.isdir(path):
        raise SharedMemoryError(f"DEVSAFE_SHM_DIR is {path!r}, which is not a folder. Create it or unset it.")
    return path


def _stem(label: str) -> str:
    if not isinstance(label, str) or not label:
        raise TypeError(f"A name must be a non-empty string, not {label!r}.")
    readable = re.sub(r"[^A-Za-z0-9]+", "_", label)[:32]
    return f"{_PREFIX}{readable}-{hashlib.sha256(label.encode()).hexdigest()[:12]}-"


def _open(path: str) -> int:
    fd = os.open(path, _FLAGS)
    if os.fstat(fd).st_uid != _USER:
        os.close(fd)
        raise PermissionError(errno.EACCES, "It belongs to another user", path)
    return fd


def _remove(path: str) -> None:
    # Windows refuses while the file is open anywhere. A later sweep takes it.
    with contextlib.suppress(OSError):
        os.unlink(path)


def require(nbytes: int, *, refused: bool = False) -> None:
    free = shutil.disk_usage(folder()).free
    if refused or nbytes > free:
        raise SharedMemoryError(
            f"{nbytes:,} bytes of shared memory are needed and {free:,} are free in {folder()}. Enlarge it "
            "(docker run --shm-size), or set DEVSAFE_SHM_DIR to a larger folder in every process."
        )


def _reserve(fd: int, nbytes: int) -> None:
    """Claim every page now. Merely sizing the file succeeds, and the first write is then a bus error."""
    require(nbytes)
    try:
        os.ftruncate(fd, nbytes)
        if sys.platform == "linux":
            os.posix_fallocate(fd, 0, nbytes)
        else:
            zeros, left = bytes(2**20), nbytes
            while left:
                left -= os.write(fd, zeros[:left])
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT):
            require(nbytes, refused=True)
        raise


class Region:
    """`memory` is the mapping and `bytes` a uint8 tensor over it. `name` attaches from any process."""

    def __init__(self, name: str) -> None:
        """Attach to an existing region."""
        self.name, self._creator = name, 0
        try:
            # A mapping keeps its descriptor's locks alive, even after a fork, so locks get their own.
            self._adopt(_open(name))
            with io.FileIO(_open(name), "r+") as file:
                self.memory = mmap.mmap(file.fileno(), 0)
        except (FileNotFoundError, ValueError):
            raise PeerGoneError(f"The shared memory {name} is gone: its owner has closed or died.") from None
        except PermissionError:
            raise DevsafeError(f"The shared memory {name} belongs to another OS user.") from None
        self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)
        self._address = self.bytes.data_ptr()
        _regions.add(self)

    @classmethod
    def create(cls, label: str, nbytes: int) -> "Region":
        """A region of zeros. It and its parts last until it is closed or collected, or the process ends."""
        while True:
            name = os.path.join(folder(), _stem(label) + secrets.token_hex(8))
            fd = os.open(name, _FLAGS | os.O_CREAT | os.O_EXCL, 0o600)
            if _try_lock(fd, True) and os.path.exists(name):
                break
            os.close(fd)  # A sweep saw the file before it was locked.
        region = cls._fill(name, fd, nbytes)
        region._creator = os.getpid()
        weakref.finalize(region, _disown, name, region._creator)
        return region

    def create_part(self, suffix: str, nbytes: int) -> "Region":
        """A region named `name.suffix` that this one owns. Once closed, it stays and costs no descriptor."""
        name = f"{self.name}.{suffix}"
        return self._fill(name, os.open(name, _FLAGS | os.O_CREAT | os.O_EXCL, 0o600), nbytes)

    @classmethod
    def _fill(cls, name: str, fd: int, nbytes: int) -> "Region":
        try:
            _reserve(fd, max(nbytes, 1))
            region = cls(name)
        except BaseException:
            os.close(fd)
            _remove(name)
            raise
        region._close_fd()
        region._adopt(fd)
        if sys.platform == "linux":
            # MADV_POPULATE_WRITE, where the kernel has it. A fault per page would cost three times the copy.
            _libc.madvise(region._address, nbytes, 23)
        return region

    def _adopt(self, fd: int) -> None:
        self._fd, self._close_fd = fd, weakref.finalize(self, os.close, fd)

    def parts(self) -> list[str]:
        """The suffixes of this region's parts."""
        return _suffixes(self.name)

    def owner_alive(self) -> bool:
        """Whether the process that called `create` for this region, or for its parent, still holds it."""
        if self._creator == os.getpid():
            return self._close_fd.alive
        if _owner(self.name) != self.name:
            return _alive(_owner(self.name))
        try:
            return self._close_fd.alive and not _try_lock(self._fd, False)
        finally:
            self.unlock()

    def try_lock(self, *, exclusive: bool) -> bool:
        """Lock a part against other handles, without waiting. Death releases the lock."""
        return self._close_fd.alive and _try_lock(self._fd, exclusive)

    def unlock(self) -> None:
        if self._close_fd.alive:
            _unlock(self._fd)

    def lease(self) -> mmap.mmap:
        """A copy-on-write mapping of a read-locked part. It holds a read lock of its own while it lives."""
        try:
            file = io.FileIO(self.name)
        except FileNotFoundError:
            # With no name there is no second lock to be had.
            duplicate = mmap.mmap(-1, len(self.memory), access=mmap.ACCESS_COPY)
            duplicate[:] = self.memory
            return duplicate
        with file:
            _try_lock(file.fileno(), False)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def wait(self, seen: int, seconds: float) -> None:
        """Sleep until `wake`, unless the counter in the first bytes has left `seen`. May return early."""
        if sys.platform != "linux" or _FUTEX is None:
            time.sleep(min(seconds, 0.002))
        else:
            timespec = (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))
            _syscall(_FUTEX, self._address, 0, seen & 0xFFFFFFFF, timespec)

    def wake(self) -> None:
        if sys.platform == "linux" and _FUTEX is not None:
            _syscall(_FUTEX, self._address, 1, 2**31 - 1, None)

    def unlink(self, *, shrink: bool = False) -> None:
        """Remove the name. `shrink` frees all but the first page now, even where it is still mapped."""
        if shrink and len(self.memory) > mmap.PAGESIZE:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, mmap.PAGESIZE)
        _remove(self.name)

    def close(self) -> None:
        """Release locks and, in the owner, remove the files. The mapping goes with its last reference."""
        if self._creator == os.getpid():
            self.unlock()
        self._close_fd()
        _disown(self.name, self._creator)


def _owner(name: str) -> str:
    area, file = os.path.split(name)
    return os.path.join(area, file.partition(".")[0])


def _suffixes(name: str) -> list[str]:
    area, file = os.path.split(name + ".")
    try:
        return [other.removeprefix(file) for other in os.listdir(area) if other.startswith(file)]
    except FileNotFoundError:
        return []


def _disown(name: str, creator: int) -> None:
    if creator == os.getpid():
        _remove(name)
        for suffix in _suffixes(name):
            _remove(f"{name}.{suffix}")


def _alive(name: str, *, remove_dead: bool = False) -> bool:
    try:
        fd = _open(name)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        if not _try_lock(fd, False):
            return True
        if remove_dead:
            _remove(name)  # Under the lock, so that `create` can tell.
        return False
    finally:
        _unlock(fd)
        os.close(fd)


def find(label: str) -> list[str]:
    """The names of the regions that living owners created with `label`."""
    area, stem = folder(), _stem(label)
    names = [
        os.path.join(area, file) for file in os.listdir(area) if file.startswith(stem) and "." not in file
    ]
    return [name for name in names if _alive(name)]


def sweep() -> None:
    """Remove what this user's dead owners left."""
    area = folder()
    for name in [os.path.join(area, file) for file in os.listdir(area) if file.startswith(_PREFIX)]:
        if not _alive(_owner(name), remove_dead=True) and (name != _owner(name) or sys.platform == "win32"):
            _remove(name)


def _after_fork() -> None:
    # Inherited descriptors share their locks: a child would keep a dead owner alive, or undo a reader's lock.
    for region in list(_regions):
        if region._close_fd.alive:
            region._close_fd()
            with contextlib.suppress(OSError):
                region._adopt(_open(region.name))


_regions: "weakref.WeakSet[Region]" = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
