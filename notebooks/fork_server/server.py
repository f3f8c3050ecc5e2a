"""The server's side of the steps that the package describes."""

import fcntl
import os
import pickle
import socket

from fork_server import client, preloaded, program
from fork_server.launch import Launch, conditions


def main() -> None:
    owner = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _close_all_but(owner.fileno())
    preloaded.load()
    # Each fork comes round this loop once more, as the server of the program that its parent runs.
    while True:
        caller = _fork_on_request(owner)
        launch, descriptors = _receive(caller)
        if launch.group is None:
            os.setsid()
        else:
            os.setpgid(0, launch.group)
        ours, owner = socket.socketpair()
        server = os.fork()
        if server:
            break
        os.setpgid(0, 0)
        caller.close()
        ours.close()
        _close_all_but(owner.fileno())

    owner.close()
    program.set_signals(launch)
    _answer(caller, accepted=True)
    own_socket = _place(descriptors, launch.descriptors, ours)
    client.servers[conditions(launch.env)] = client.Server(server, own_socket)
    client.is_served = True
    program.run(launch)


def _close_all_but(descriptor: int) -> None:
    os.closerange(3, descriptor)
    os.closerange(descriptor + 1, max(int(name) for name in os.listdir("/proc/self/fd")) + 1)


def _fork_on_request(owner: socket.socket) -> socket.socket:
    """Serve until the owner is gone. Returns only in a new process, with its socket to the caller."""
    while True:
        _, received, _, _ = socket.recv_fds(owner, 1, 1)
        if not received:
            os._exit(0)
        caller = socket.socket(fileno=received[0])
        middle = os.fork()
        if middle == 0:
            if os.fork():
                os._exit(0)
            owner.close()
            return caller
        os.waitpid(middle, 0)
        with caller:
            try:
                caller.send(b".")
            except BrokenPipeError:  # The caller was interrupted.
                continue


def _receive(caller: socket.socket) -> tuple[Launch, list[int]]:
    try:
        _, descriptors, _, _ = socket.recv_fds(caller, 1, client.MAX_DESCRIPTORS)
        with caller.makefile("rb") as stream:
            launch = pickle.load(stream)
    except (EOFError, OSError, pickle.UnpicklingError):  # The caller was interrupted.
        os._exit(1)
    if preloaded.is_replaced_in([launch.first_path() or launch.cwd, *launch.python_path()]):
        _answer(caller, accepted=False)
        os._exit(0)
    return launch, descriptors


def _answer(caller: socket.socket, accepted: bool) -> None:
    with caller:
        caller.sendall(pickle.dumps((os.getpid(), accepted)))


def _place(descriptors: list[int], numbers: list[int], own_socket: socket.socket) -> socket.socket:
    """Give each descriptor its number, and move the socket out of their way."""
    first_free = max(numbers) + 1
    moved = []
    for descriptor in [*descriptors, own_socket.detach()]:
        moved.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, first_free))
        os.close(descriptor)
    own_socket = socket.socket(fileno=moved.pop())
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return own_socket
