"""Experiments that use Ray. A notebook starts Ray once, and each experiment is a job on it, with new workers."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from casebook import experiments
from casebook.folders import NOTEBOOKS
from casebook.forked_workers import forked_workers
from casebook.local_ray import join_ray

RESOURCE = {"cuda": "GPU", "npu": "NPU"}
# With this switch on, Ray still assigns each worker a card, but no longer hides the other cards from it.
NOSET = {
    "cuda": "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",
    "npu": "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES",
}


class Cluster:
    """One node that hands out these cards. It starts with the first job, and ends with `stop` or the kernel."""

    def __init__(self, *, gpus: int, npus: int) -> None:
        self._options = {"num_cpus": 0, "num_gpus": gpus, "resources": {"NPU": npus}}
        self._head: subprocess.Popen[bytes] | None = None
        self._variables: dict[str, str] = {}  # with which a process can join

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        machine: str,
        noset: bool,
        releases: Sequence[str] = (),
    ) -> Any:
        """`experiments.run`, in a process that has joined the cluster."""

        @functools.wraps(function)
        def job() -> Any:
            switches = dict.fromkeys(NOSET.values(), str(int(noset)))
            with forked_workers() as python, join_ray(env=switches, python=python):
                return function(*args)

        try:
            if self._head is None:
                self._start()
            return experiments.run(job, machine=machine, releases=releases, env=self._variables)
        except KeyboardInterrupt:
            self.stop()
            raise

    def stop(self) -> None:
        head, self._head = self._head, None
        if head:
            head.communicate()  # closes its input

    def _start(self) -> None:
        print("Starting Ray on this machine.", flush=True)
        # A mask in the reader's environment is about real cards.
        env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
        self._head = subprocess.Popen(
            [sys.executable, "-m", "casebook.local_ray", json.dumps(self._options)],
            env={"OMP_NUM_THREADS": "1", **env, "PYTHONPATH": str(NOTEBOOKS)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        printed = []
        for line in self._head.stdout:
            if line.startswith(b"{"):
                self._variables = json.loads(line)
                return
            printed.append(line.decode(errors="replace"))
        self.stop()
        raise RuntimeError(f"Ray did not start:\n{''.join(printed)}")


def one_card(backend: str) -> dict[str, Any]:
    """Ray's options for an actor that has a card to itself."""
    if backend == "cuda":
        return {"num_cpus": 0, "num_gpus": 1}
    return {"num_cpus": 0, "resources": {RESOURCE[backend]: 1}}


def assigned_card(backend: str) -> int:
    """In an actor, the physical card that Ray gave it."""
    import ray

    return int(ray.get_runtime_context().get_accelerator_ids()[RESOURCE[backend]][0])
