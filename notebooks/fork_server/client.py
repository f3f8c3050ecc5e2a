"""The caller's side. It stands in for the one call through which subprocess and multiprocessing launch."""

import _posixsubprocess
import atexit
import contextlib
import ctypes
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from fork_server.launch import Launch, conditions

MAX_DESCRIPTORS = 250  # about as many as one message can carry
_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
_PYTHON = sys.executable
_START_SERVER = f"""
import sys
sys.path[0] = {str(Path(__file__).parent.parent)!r}  # in place of the current folder
from fork_server.server import main
del sys.path[0]
main()
"""


class Server(NamedTuple):
    pid: int
    socket: socket.socket


class _Call(NamedTuple):
    """The arguments of `_posixsubprocess.fork_exec`, as far as they are the same in every Python from 3.11."""

    args: list[Any]
    executables: list[bytes]
    close_fds: bool
    pass_fds: tuple[int, ...]
    cwd: Any
    env: list[bytes] | None
    stdin: int
    parents_stdin: int
    parents_stdout: int
    stdout: int
    parents_stderr: int
    stderr: int
    parents_error_pipe: int
    error_pipe: int
    restore_signals: bool
    start_new_session: bool
    process_group: int
    gid: int | None
    groups: list[int] | None
    uid: int | None
    umask: int
    preexec_fn: Any


servers: dict[tuple[object, ...], Server] = {}  # this process's own, by the conditions that they serve
is_served = False  # whether this process came from a server
_asked = ContextVar("asked", default=False)
_lock = threading.Lock()
_real_fork_exec = _posixsubprocess.fork_exec


@contextlib.contextmanager
def serving() -> Iterator[None]:
    token = _asked.set(True)
    try:
        yield
    finally:
        _asked.reset(token)


def _fork_exec(*arguments: Any) -> int:
    if _asked.get() or is_served:
        pid = _serve(_Call(*arguments[: len(_Call._fields)]))
        if pid is not None:
            return pid
    return _real_fork_exec(*arguments)


def _serve(call: _Call) -> int | None:
    """The new process's pid, or None if this launch has to be a real one."""
    descriptors = _descriptors(call)
    launch = _describe(call, list(descriptors))
    if launch is None:
        return None
    key = conditions(launch.env)
    with _lock:
        if key not in servers and _asked.get():
            servers[key] = _start_server(launch.env)
        if key not in servers:
            return None
        try:
            return _request(servers[key], launch, list(descriptors.values()))
        except (OSError, EOFError):  # The server was killed, or found no torch.
            _stop(servers.pop(key))
            return None


def _descriptors(call: _Call) -> dict[int, int]:
    """Each descriptor of the new process, and the one of this process that it copies."""
    found = {number: number for number in call.pass_fds if number != call.error_pipe}
    inherited = [0, 1, 2]
    if not call.close_fds:
        inherited = [int(name) for name in os.listdir("/proc/self/fd")]
    for number in inherited:
        with contextlib.suppress(OSError):
            if os.get_inheritable(number):
                found[number] = number
    for number, redirected in enumerate([call.stdin, call.stdout, call.stderr]):
        if redirected != -1:
            found[number] = redirected
    return found


def _describe(call: _Call, descriptors: list[int]) -> Launch | None:
    """None for a launch that a fork cannot imitate."""
    if os.fsdecode(call.executables[0]) != _PYTHON:
        return None
    if any(option is not None for option in (call.gid, call.groups, call.uid, call.preexec_fn)):
        return None
    if len(descriptors) > MAX_DESCRIPTORS or not {0, 1, 2} <= set(descriptors):
        return None
    cwd = os.path.realpath(os.fsdecode(call.cwd or "."))
    command = [os.fsdecode(word) for word in call.args]
    flags, program = [], command[1:]
    while program and re.fullmatch("-[uBP]|-W.+", program[0]):
        flags.append(program.pop(0))
    if not _is_program(program, cwd):
        return None
    env = dict(os.environ)
    if call.env is not None:
        env = dict(os.fsdecode(entry).split("=", 1) for entry in call.env)
    if env.get("PYTHONSAFEPATH"):
        return None
    return Launch(
        command=command,
        flags=flags,
        program=program,
        env=env,
        cwd=cwd,
        descriptors=descriptors,
        group=_group(call),
        umask=_umask(call),
        ignored_signals=[n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN],
        blocked_signals=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    )


def _is_program(words: list[str], cwd: str) -> bool:
    if not words or not os.path.isdir(cwd):
        return False
    if words[0] in ("-c", "-m"):
        return len(words) > 1
    return words[0].endswith(".py") and os.path.isfile(os.path.join(cwd, words[0]))


def _group(call: _Call) -> int | None:
    if call.start_new_session:
        return None
    if call.process_group >= 0:
        return call.process_group
    return os.getpgrp()


def _umask(call: _Call) -> int:
    if call.umask >= 0:
        return call.umask
    current = os.umask(0o077)
    os.umask(current)
    return current


def _start_server(env: dict[str, str]) -> Server:
    # These belong to each program. PYTHONPATH may hold other releases, or the simulator's start-up hook.
    env = {name: value for name, value in env.items() if name not in ("PYTHONPATH", "PYTHONWARNINGS")}
    ours, theirs = socket.socketpair()
    with theirs:
        streams = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        # In a process group of its own, it does not hear a Ctrl-C that is meant for a program.
        pid = os.posix_spawn(_PYTHON, [_PYTHON, "-c", _START_SERVER], env, file_actions=streams, setpgroup=0)
    return Server(pid, ours)


def _request(server: Server, launch: Launch, descriptors: list[int]) -> int | None:
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(None)
        with theirs, _adopting_orphans():
            socket.send_fds(server.socket, [b"."], [theirs.fileno()])
            theirs.close()
            if not ours.recv(1):
                raise EOFError
        socket.send_fds(ours, [b"."], descriptors)
        ours.sendall(pickle.dumps(launch))
        with ours.makefile("rb") as answers:
            pid, accepted = pickle.load(answers)
    if accepted:
        return pid
    os.waitpid(pid, 0)
    return None


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    prctl = ctypes.CDLL(None).prctl
    before = ctypes.c_int()
    prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _stop(server: Server) -> None:
    with contextlib.suppress(OSError):
        server.socket.shutdown(socket.SHUT_RDWR)
        os.waitpid(server.pid, 0)
    server.socket.close()


def _stop_all() -> None:
    while servers:
        _stop(servers.popitem()[1])


def _forget_all() -> None:
    """After a fork. The parent's servers can give children to the parent only."""
    global _lock
    _lock = threading.Lock()
    _asked.set(False)
    while servers:
        servers.popitem()[1].socket.close()


_posixsubprocess.fork_exec = subprocess._fork_exec = _fork_exec
subprocess._USE_POSIX_SPAWN = False
atexit.register(_stop_all)
os.register_at_fork(after_in_child=_forget_all)
