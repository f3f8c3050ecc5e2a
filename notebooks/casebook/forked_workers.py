"""Forks Ray's workers from one process that has done their imports, on which each would spend most of its life.

Ray launches workers from C++. So it is given ray_worker_stub.py to launch, which sends its command line and
environment here.
"""

import contextlib
import json
import multiprocessing.forkserver
import os
import runpy
import shlex
import socketserver
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

_STUB = Path(__file__).with_name("ray_worker_stub.py")


@contextlib.contextmanager
def forked_workers(imports: Sequence[str]) -> Iterator[str]:
    """Give the `py_executable` for a job's runtime_env. The job's workers end with the block.

    imports: modules that start no GPU runtime as they load, since a worker gets its mask only later.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", *imports])
    multiprocessing.forkserver.ensure_running()  # now, for Ray changes limits that fork_server must match

    class StartWorker(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            worker = context.Process(target=_work, args=json.loads(self.rfile.readline()))
            worker.start()
            worker.join()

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
                for worker in multiprocessing.active_children():
                    worker.kill()


def _work(arguments: list[str], env: dict[str, str]) -> None:
    os.setsid()  # Ray may kill a worker's whole process group.
    os.environ.update(env)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
