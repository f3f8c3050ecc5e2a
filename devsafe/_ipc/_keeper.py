"""Looks after the parcels that a sender has queued, once that sender has exited.

The keeper is this file, run as a small process without torch. It takes over the sender's lock, so no sweep takes
the files, and removes them itself when no receiver can come any more: when the pipes that they were queued in
have lost their readers, or, where those pipes are not known, when the sender's parent has ended.

With no arguments it only removes the files that an exiting process still maps, as Windows refuses that process.
"""

import contextlib
import functools
import glob
import multiprocessing
import os
import stat
import subprocess
import sys
import time
from collections.abc import Iterator

_POLL_SECONDS = 0.02
# A reader that has outlived the sender's parent gets this long to unpickle the last message.
_LAST_READER_SECONDS = 0.5
# Windows refuses to remove a file until the sender, which is exiting, has let go of it.
_REMOVAL_SECONDS = 60

_started: list[subprocess.Popen[bytes]] = []  # One that is collected while it runs gives a warning.

if sys.platform == "win32":
    import _winapi
    import msvcrt

    def own_pipes() -> list[int]:
        """A process cannot list its handles here."""
        return []

    def _holds_data(pipe: int) -> bool:
        return False

    def _has_reader(pipe: int) -> bool:
        return False

    def _launch(command: list[str], lock: int, pipes: list[int]) -> bool:
        """A child cannot inherit a lock here. It takes one of its own, and says when it has."""
        from devsafe._ipc._system import KEEPERS_BYTE

        # With a console of its own, Ctrl-C does not stop it from cleaning up.
        keeper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, creationflags=subprocess.CREATE_NO_WINDOW
        )
        _started.append(keeper)
        assert keeper.stdin and keeper.stdout
        with keeper.stdin:
            keeper.stdin.write(b"%d" % KEEPERS_BYTE)
        with keeper.stdout:
            return bool(keeper.stdout.readline())

    @contextlib.contextmanager
    def _owning(region: str) -> Iterator[None]:
        with open(region, "r+b", buffering=0) as file:
            file.seek(int(sys.stdin.read()))
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            print("locked", flush=True)
            yield

    def _is_running(pid: int) -> bool:
        with contextlib.suppress(OSError):
            process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
            is_running = _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_TIMEOUT
            _winapi.CloseHandle(process)
            return is_running
        return False

else:
    import fcntl
    import select
    import termios

    def own_pipes() -> list[int]:
        """New descriptors for the pipes that this process writes to, other than its output."""
        pipes = []
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                writes = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
                if fd > 2 and writes and stat.S_ISFIFO(os.fstat(fd).st_mode) and fd not in pipes:
                    pipes.append(os.dup(fd))
        return pipes

    def _holds_data(pipe: int) -> bool:
        if sys.platform == "darwin":  # There, FIONREAD gives 0 for the end that writes.
            return os.fstat(pipe).st_size > 0
        return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))

    def _has_reader(pipe: int) -> bool:
        poll = select.poll()
        poll.register(pipe, select.POLLERR | select.POLLHUP)
        return not poll.poll(0)

    def _launch(command: list[str], lock: int, pipes: list[int]) -> bool:
        # In a session of its own, Ctrl-C does not stop it from cleaning up.
        keeper = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[lock, *pipes],
            start_new_session=True,
        )
        _started.append(keeper)
        return True

    @contextlib.contextmanager
    def _owning(region: str) -> Iterator[None]:
        yield  # The lock has come with an inherited descriptor.

    def _is_running(pid: int) -> bool:
        if sys.platform == "linux":
            return os.path.exists(f"/proc/{pid}/exe")  # Unlike a signal, this tells a zombie.
        with contextlib.suppress(OSError):
            os.kill(pid, 0)
            return pid > 0
        return False


def start(region: str, lock: int, pipes: list[int]) -> bool:
    """Start a keeper for `region`, whose lock is on the descriptor `lock`. False if none is needed."""
    pipes = list(filter(_holds_data, pipes))
    parent = multiprocessing.parent_process()
    if not pipes and parent is None:
        return False
    arguments = [region, getattr(parent, "pid", 0), *pipes]
    try:
        return _launch([sys.executable, "-I", "-S", __file__, *map(str, arguments)], lock, pipes)
    except OSError:
        return False


@functools.cache
def _remover(pid: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", __file__]
    hidden = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, creationflags=hidden
    )


def remove_after_exit(path: str) -> None:
    """If no process can be started, the file is left to the next sweep."""
    with contextlib.suppress(OSError):
        paths = _remover(os.getpid()).stdin
        assert paths
        paths.write(os.fsencode(path) + b"\0")


def _wait_for_receivers(tickets: list[str], parent: int, pipes: list[int]) -> None:
    # What has left a pipe may not have been unpickled yet. Without pipes, nothing is known.
    may_be_read = not pipes
    while tickets := list(filter(os.path.exists, tickets)):
        for pipe in list(pipes):
            drained = not _holds_data(pipe)
            if drained or not _has_reader(pipe):
                may_be_read |= drained
                pipes.remove(pipe)
                os.close(pipe)
        if not pipes and not (may_be_read and _is_running(parent)):
            time.sleep(_LAST_READER_SECONDS)
            return
        time.sleep(_POLL_SECONDS)


def _remove(paths: list[str]) -> None:
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while paths and time.monotonic() < deadline:
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if paths := list(filter(os.path.exists, paths)):
            time.sleep(_POLL_SECONDS)


def _keep(region: str, parent: int, pipes: list[int]) -> None:
    with _owning(region):
        tickets = glob.glob(glob.escape(region) + ".*")
        _wait_for_receivers(tickets, parent, pipes)
    _remove([*tickets, region])


if __name__ == "__main__":
    if sys.argv[1:]:
        _keep(sys.argv[1], int(sys.argv[2]), list(map(int, sys.argv[3:])))
    else:
        _remove(os.fsdecode(sys.stdin.buffer.read()).split("\0"))  # The input ends with its writer.
