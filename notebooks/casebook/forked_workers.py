"""Has the fork server start Ray's workers, which would otherwise spend most of their lives importing torch.

Ray launches workers from C++, out of the fork server's reach. So it is given ray_worker_stub.py to launch, which
sends its command line and environment here.
"""

import contextlib
import json
import shlex
import socketserver
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import fork_server

_STUB = Path(__file__).with_name("ray_worker_stub.py")


@contextlib.contextmanager
def forked_workers() -> Iterator[str]:
    """Give the `py_executable` for a job's runtime_env. The job's workers end with the block."""
    workers: list[subprocess.Popen[bytes]] = []

    class StartWorker(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            arguments, env = json.loads(self.rfile.readline())
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)  # a worker opens its own logs
            with fork_server.serving():
                # In a session of its own, because Ray may kill a worker's whole process group.
                worker = subprocess.Popen(
                    [sys.executable, *arguments], env=env, start_new_session=True, **quiet
                )
            workers.append(worker)
            worker.wait()

    # A short path, since socket names must fit in 107 bytes.
    with tempfile.TemporaryDirectory(prefix="workers", dir="/tmp") as folder:
        address = f"{folder}/socket"
        with socketserver.ThreadingUnixStreamServer(address, StartWorker) as server:
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield shlex.join([sys.executable, "-I", "-S", str(_STUB), address])
            finally:
                server.shutdown()
                for worker in workers:
                    worker.kill()
