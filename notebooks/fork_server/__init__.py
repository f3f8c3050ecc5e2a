"""Starts Python programs as forks of a process that has imported torch, which saves seconds each.

    with fork_server.serving():
        subprocess.run([sys.executable, "script.py"])

The program is a true child of its caller, so its pid, signals, pipes and exit status work as usual. The Python
programs that it starts in turn, through subprocess or multiprocessing, are served too. A launch that a fork
cannot imitate is left to the system, and so is every launch outside Linux or beside a real GPU. So are the launches
of a process that came from `os.fork` or from multiprocessing's "fork" or "forkserver": it has no server.

One launch goes like this:

1. The caller makes itself a subreaper, so that the kernel gives it its descendants' orphans.
2. It sends the server one end of a new socket.
3. The server forks twice, and the middle process exits. The caller is now the parent of the new process.
4. The caller sends a `Launch` and its descriptors. The new process answers with its pid.
5. That process forks a server of its own while it is still untouched, and then runs the program.

A server exits when its owner's end of their socket closes.

How a served program differs from one that the system started:

- Its server is one more child process, and one more descriptor.
- torch's and pytest's dependencies are imported already, and `import torch` brings all of preloaded.MODULES.
- It has the same string hashes as the other forks, and its tracebacks begin with the server's frames.
- `-P` keeps the program's folder off its path, but does not show in sys.flags.
- torch's own modules and C++ objects are not destroyed at exit. With Triton, stderr ends after the exit handlers.
"""

import contextlib
import os
import sys
from contextlib import AbstractContextManager

# What a real driver does in a new process is itself under test. /dev/dxg is WSL2's, and /dev/kfd is ROCm's.
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/davinci_manager")


def is_available() -> bool:
    return sys.platform == "linux" and not any(os.path.exists(driver) for driver in _DRIVERS)


def serving() -> AbstractContextManager[None]:
    """Serve the Python programs that this thread starts in the block."""
    if not is_available():
        return contextlib.nullcontext()
    from fork_server import client

    return client.serving()
