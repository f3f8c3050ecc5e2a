"""Jobs on the tests' shared Ray, and a Ray with several nodes on this machine."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from casebook.forked_workers import forked_workers
from casebook.local_ray import join_ray, local_ray


@contextlib.contextmanager
def ray_job(env: dict[str, str] | None = None, **cluster: Any) -> Iterator[ModuleType]:
    """A job on the shared Ray, or on one of its own with the options `cluster`.

    Its workers are forks that have imported torch. tests/sanitizer/test_children.py has those that Ray launches.
    """
    vars(sys.modules["__main__"]).pop(
        "__file__", None
    )  # or multiprocessing would run the script in each worker
    with forked_workers([]) as python:
        if cluster:
            job = local_ray(env=env, runtime_env={"py_executable": python}, **cluster)
        else:
            job = join_ray(env=env, python=python)
        with job as ray:
            yield ray


class LocalCluster:
    """Ray nodes on loopback. Each added node has its own shared-memory folder, as another machine would."""

    def __init__(self, ray: ModuleType) -> None:
        self.ray = ray
        self.nodes: dict[str, Any] = {}

    def add_node(self, **resources: float) -> str:
        """Start a node with only these custom resources, and return its id."""
        private = self.ray._private
        parameters = private.parameter.RayParams(
            gcs_address=self.ray.get_runtime_context().gcs_address,
            resources={"TPU": 0, **resources},
            num_cpus=0,
            num_gpus=0,
            object_store_memory=200 * 2**20,
            include_log_monitor=False,
            node_manager_port=0,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=None,
        )
        with mock.patch.dict(os.environ, {"DEVSAFE_SHM_DIR": tempfile.mkdtemp(dir=Path.home())}):
            node = private.node.Node(parameters, head=False)
        self.nodes[node.node_id] = node
        private.services.wait_for_node(node.gcs_address, node.plasma_store_socket_name, 60)
        return node.node_id

    def kill_node(self, node_id: str) -> None:
        self.nodes.pop(node_id).kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


@contextlib.contextmanager
def local_cluster(start: Callable[..., Any] = local_ray, **options: Any) -> Iterator[LocalCluster]:
    """`local_ray` or `ray_job`, to which nodes can be added.

    The head of ray.cluster_utils.Cluster sends a usage report even when that is disabled. This one does not.
    """
    with start(**options) as ray:
        cluster = LocalCluster(ray)
        try:
            yield cluster
        finally:
            for node_id in list(cluster.nodes):
                cluster.kill_node(node_id)
