"""Named shared memory whose owner's death is noticed.

A region is a mapped file that only its user can open. Its owner holds a lock on it, which the kernel drops
however the owner ends. The files NAME.SUFFIX are its parts, and last as long as it does. Names are never
reused, so anyone can remove a dead owner's files.
"""

import contextlib
import errno
import io
import mmap
import os
import secrets
import shutil
from collections.abc import Iterator

import torch

from devsafe._core._errors import DevsafeError, PeerGoneError, SharedMemoryError
from devsafe._ipc import _system
from devsafe._ipc._removal import remove

_PREFIX = f"devsafe-{_system.USER}-"
_NO_ROOM = (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT)


def folder() -> str:
    path = os.path.abspath(os.environ.get("DEVSAFE_SHM_DIR") or _system.default_folder())
    if not os.path.isdir(path):
        raise SharedMemoryError(f"DEVSAFE_SHM_DIR is {path!r}, which is not a folder. Create it or unset it.")
    return path


def path_of(stem: str) -> str:
    return os.path.join(folder(), _PREFIX + stem)


def free_bytes() -> int:
    return shutil.disk_usage(folder()).free


def require(nbytes: int) -> None:
    if nbytes > free_bytes():
        raise _too_little(nbytes)


def _too_little(nbytes: int) -> SharedMemoryError:
    return SharedMemoryError(
        f"{nbytes:,} bytes of shared memory are needed and {free_bytes():,} are free in {folder()}. "
        "Enlarge it (docker run --shm-size), or set DEVSAFE_SHM_DIR to a larger folder in every process."
    )


@contextlib.contextmanager
def explaining(nbytes: int = 0) -> Iterator[None]:
    """Turn what the system refuses, in a block that asks for `nbytes`, into advice."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise _too_little(nbytes) from None
        remedy = "Set DEVSAFE_SHM_DIR to a local folder that this user can write, in every process."
        if error.errno in (errno.EMFILE, errno.ENFILE):
            remedy = "Close some files, or raise the limit with `ulimit -n`."
        raise SharedMemoryError(f"Cannot use shared memory in {folder()}: {error}. {remedy}") from error


class Region:
    """`name` attaches to it from any process. `memory` is the mapping, and `bytes` a uint8 tensor over it."""

    def __init__(self, name: str, file: io.FileIO | None = None) -> None:
        """Attach to an existing region. `file` is a descriptor for it, whose locks become this object's."""
        self.name = name
        self._owner_pid = 0
        with explaining():
            try:
                self._file = file or _system.open_file(name)
                self._map()
            except (FileNotFoundError, ValueError):
                raise PeerGoneError(
                    f"The shared memory {name} is gone: its owner has closed or died."
                ) from None
            except PermissionError:
                raise DevsafeError(f"The shared memory {name} belongs to another OS user.") from None
        _system.after_fork(self._leave_parents_locks)

    def _map(self) -> None:
        # A mapping keeps its descriptor's locks alive, even after a fork, so it gets one of its own.
        with self._file_again() as unlocked:
            self.memory = mmap.mmap(unlocked.fileno(), 0)
        self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)
        self._address = self.bytes.data_ptr()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()

    @classmethod
    def create(cls, stem: str, nbytes: int) -> "Region":
        """A region of zeros, whose name begins with `stem`. It and its parts last until it is closed or collected."""
        with explaining(nbytes):
            while True:
                name = path_of(stem) + secrets.token_hex(8)
                file = _system.create_file(name)
                if _system.try_lock(file, exclusive=True) and os.path.exists(name):
                    break
                file.close()  # A sweep saw the file before it was locked.
            region = cls._fill(name, file, nbytes)
        region._owner_pid = os.getpid()
        return region

    def create_part(self, suffix: str, nbytes: int) -> "Region":
        """A region of zeros that this one owns. Once closed, it stays and costs no descriptor."""
        name = f"{self.name}.{suffix}"
        with explaining(nbytes):
            return self._fill(name, _system.create_file(name), nbytes)

    @classmethod
    def _fill(cls, name: str, file: io.FileIO, nbytes: int) -> "Region":
        try:
            require(nbytes)
            _system.reserve(file, max(nbytes, 1))
            region = cls(name, file)
        except BaseException:
            file.close()
            remove(name)
            raise
        _system.populate(region._address, len(region.memory))
        return region

    def grow(self, nbytes: int) -> None:
        """Make it at least `nbytes` long. `memory` and `bytes` are then new objects."""
        if nbytes > len(self.memory):
            with explaining(nbytes):
                _system.reserve(self._file, nbytes - len(self.memory), len(self.memory))
                self._map()

    def parts(self) -> list[str]:
        """The suffixes of this region's parts."""
        return [path.removeprefix(f"{self.name}.") for path in paths(f"{self.name}.")]

    def again(self) -> "Region":
        """Another attachment, with locks of its own, that also maps what has been written past the end."""
        return Region(self.name, self._file_again())

    def _file_again(self) -> io.FileIO:
        with explaining():
            try:
                return _system.reopen(self._file, self.name)
            except FileNotFoundError:
                # The owner has gone, so it no longer matters that the two share their locks.
                return io.FileIO(os.dup(self._file.fileno()), "r+")

    def read(self, start: int, nbytes: int) -> bytes:
        """Bytes that may lie past the end of the mapping. On macOS a new mapping would flush the whole file."""
        with explaining(), open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(start)
            return file.read(nbytes)

    def write(self, start: int, data: bytes | memoryview) -> None:
        """Write bytes that may lie past the end of the mapping. The file grows as needed."""
        left = memoryview(data)
        with explaining(len(left)):
            self._file.seek(start)
            while left:
                left = left[self._file.write(left) :]

    def lease(self) -> mmap.mmap:
        """A copy-on-write mapping of a read-locked region. It holds a read lock of its own while it lives."""
        with explaining():
            try:
                with _system.reopen(self._file, self.name) as file:
                    _system.try_lock(file, exclusive=False)
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            except FileNotFoundError:
                # On macOS a removed file cannot be locked a second time, so only a copy is safe from a writer.
                private = mmap.mmap(-1, len(self.memory), access=mmap.ACCESS_COPY)
                private.write(self.memory)
                return private

    def owner_alive(self) -> bool:
        """Whether the process that called `create` for this region still holds it."""
        if self._file.closed:
            return False
        if self._owner_pid == os.getpid():
            return True
        try:
            return not self.try_lock(exclusive=False)
        finally:
            self.unlock()

    def try_lock(self, *, exclusive: bool) -> bool:
        """Lock a part against other attachments, without waiting. Death releases the lock."""
        return not self._file.closed and _system.try_lock(self._file, exclusive=exclusive)

    def unlock(self) -> None:
        if not self._file.closed:
            _system.unlock(self._file)

    def wait(self, seen: int, seconds: float) -> None:
        """Sleep until `wake`, unless the counter in the first bytes has left `seen`."""
        _system.sleep_on(self._address, seen, seconds)

    def wake(self) -> None:
        _system.wake(self._address)

    def discard(self) -> None:
        """Remove the name, and free all but the first page now, even where it is still mapped."""
        if len(self.memory) > mmap.PAGESIZE:
            with contextlib.suppress(OSError):
                self._file.truncate(mmap.PAGESIZE)
        remove(self.name)

    def close(self) -> None:
        """Release locks and, in the owner, remove the files. The mapping goes with its last reference."""
        is_owner = self._owner_pid and self._owner_pid == os.getpid()  # `os` may be gone as Python exits.
        if is_owner:
            self.unlock()
        self._file.close()
        if is_owner:
            for path in (self.name, *paths(f"{self.name}.")):
                remove(path)
        self._owner_pid = 0

    def _leave_parents_locks(self) -> None:
        # An inherited descriptor would keep a dead owner alive, or undo the parent's read lock.
        if self._file.closed:
            return
        with self._file, contextlib.suppress(SharedMemoryError):
            self._file = self._file_again()


def paths(start: str) -> list[str]:
    """The files whose path begins with `start`."""
    area, prefix = os.path.split(start)
    with explaining(), contextlib.suppress(FileNotFoundError):
        return [os.path.join(area, file) for file in os.listdir(area) if file.startswith(prefix)]
    return []


def _owner(name: str) -> str:
    area, file = os.path.split(name)
    return os.path.join(area, file.partition(".")[0])


def is_owned(name: str, *, remove_dead: bool = False) -> bool:
    """Whether the owner of this region, or of this part's region, is alive."""
    with explaining():
        try:
            file = _system.open_file(_owner(name))
        except (FileNotFoundError, PermissionError):
            return False
    with file:
        if not _system.try_lock(file, exclusive=False):
            return True
        if remove_dead:
            remove(_owner(name))  # Under the lock, so that `create` can tell.
        _system.unlock(file)
        return False


def find(stem: str, *, alive: bool = True) -> list[str]:
    """The names of the regions that were created with `stem`, and whose owners are alive, or else dead."""
    return [name for name in paths(path_of(stem)) if name == _owner(name) and is_owned(name) == alive]


def sweep(stem: str = "") -> None:
    """Remove what this user's dead owners left under `stem`."""
    names = paths(path_of(stem))
    dead = {owner for owner in set(map(_owner, names)) if not is_owned(owner, remove_dead=True)}
    for name in names:
        if _owner(name) in dead and name != _owner(name):
            remove(name)
