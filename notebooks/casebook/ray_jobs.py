"""Experiments that use Ray. A notebook starts Ray once, and each experiment is a job on it, with new workers."""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from casebook import experiments
from casebook.folders import NOTEBOOKS
from casebook.forked_workers import forked_workers
from casebook.local_ray import join_ray

# With this switch on, Ray still assigns each worker a GPU, but no longer hides the other GPUs from it.
NOSET = {
    "cuda": "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",
    "npu": "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES",
}
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


class Cluster:
    """One node that hands out these GPUs. It starts with the first job, and ends with `stop` or the kernel."""

    def __init__(self, *, gpus: int, npus: int, cpus: int = 0) -> None:
        self._options = {"num_cpus": cpus, "num_gpus": gpus, "resources": {"NPU": npus}}
        self._head: subprocess.Popen[bytes] | None = None
        self._variables: dict[str, str] = {}

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        machine: str,
        noset: bool,
        releases: Sequence[str] = (),
        env: dict[str, str] | None = None,
        imports: Sequence[str] = (),
    ) -> Any:
        """`experiments.run`, in a process that has joined the cluster.

        Its workers get `env` too, and start with `imports` loaded.
        """

        @functools.wraps(function)
        def job() -> Any:
            switches = dict.fromkeys(NOSET.values(), str(int(noset)))
            with forked_workers(imports) as python, join_ray(env=switches | (env or {}), python=python):
                return function(*args)

        with self.running() as variables:
            return experiments.run(job, machine=machine, releases=releases, env=variables | (env or {}))

    @contextlib.contextmanager
    def running(self) -> Iterator[dict[str, str]]:
        """Start it unless it is up, and give the variables with which a process can `join_ray`. Stop ends it."""
        try:
            yield self._variables or self._start()
        except KeyboardInterrupt:
            self.stop()
            raise

    def stop(self) -> None:
        head, self._head, self._variables = self._head, None, {}
        if head:
            head.communicate()  # closes its input

    def _start(self) -> dict[str, str]:
        self._head = subprocess.Popen(
            [sys.executable, "-m", "casebook.local_ray", json.dumps(self._options)],
            env=_NO_IDLE_WORKERS | experiments.environment(simulated=True) | {"PYTHONPATH": str(NOTEBOOKS)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        print("Starting Ray on this machine.", flush=True)
        printed = []
        for line in self._head.stdout:
            if line.startswith(b"{"):
                self._variables = json.loads(line)
                return self._variables
            printed.append(line.decode(errors="replace"))
        self.stop()
        raise RuntimeError(f"Ray did not start:\n{''.join(printed)}")


cluster = functools.cache(Cluster)  # so that a cell that is run again does not start a second Ray


def one_gpu(backend: str) -> dict[str, Any]:
    """Ray's options for an actor that has a GPU to itself."""
    if backend == "cuda":
        return {"num_cpus": 0, "num_gpus": 1}
    return {"num_cpus": 0, "resources": {"NPU": 1}}
