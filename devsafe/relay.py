"""Carries a publisher's versions to the other nodes of a Ray cluster. Needs Ray."""

import contextlib
import math
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from devsafe._core._errors import DevsafeError, PeerGoneError, SharedMemoryError
from devsafe._core.tensors._bytes import memory_of
from devsafe._ipc import _regions
from devsafe._weights._channel import Slot, stem_of
from devsafe._weights._manifest import Manifest
from devsafe._weights._reader import Reader
from devsafe._weights._writer import Writer

__all__ = ["Relay"]

# How often to look for new nodes, and how long to leave a node alone after a failure.
_SURVEY_SECONDS = 0.5
# How long closing waits for a node, at each step.
_GRACE_SECONDS = 5.0
# Ray gives every node resources that start like this, whether or not it is meant to run anything.
_IMPLICIT_RESOURCES = ("memory", "object_store_memory", "node:")


@cache
def _store_files(node_id: str) -> list[Path]:
    """The files of this node's object store. They have no names, but its raylet keeps them open."""
    files = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"--node_id={node_id}".encode() in (process / "cmdline").read_bytes():
                files += [file for file in (process / "fd").iterdir() if "/plasma" in os.path.realpath(file)]
    return files


def _require_room(nbytes: int) -> None:
    """Ray's store takes its pages as it first uses them, and dies of SIGBUS if they have gone."""
    folder, free, promised = _regions.folder(), _regions.free_bytes(), 0
    for file in _store_files(ray.get_runtime_context().get_node_id()):
        with contextlib.suppress(FileNotFoundError):
            if (store := file.stat()).st_dev == os.stat(folder).st_dev:
                promised += max(store.st_size - 512 * store.st_blocks, 0)
    if promised and promised + nbytes > free:
        raise SharedMemoryError(
            f"{folder} has {free:,} bytes free and needs {promised + nbytes:,}, of which Ray's object store may "
            f"yet take {promised:,}. Enlarge it, lower Ray's object_store_memory, or set DEVSAFE_SHM_DIR."
        )


class _WriterBesideRay(Writer):
    def _add_slot(self) -> int:
        # The first slot is of no use without the second.
        _require_room(self._manifest.nbytes * max(2 - len(self._slots), 1))
        return super()._add_slot()


class _Mirror:
    """An actor that stands in for the publisher on one node, under its name and with its version numbers."""

    def __init__(self, name: str, manifest: bytes) -> None:
        self._name, self._manifest = name, Manifest.decode(manifest)
        self._writer: Writer | None = None

    def write(self, version: int, contents: tuple[Any, bytes]) -> int | None:
        """Gives the version, or None if the node has a publisher of this name and layout already."""
        tensors, extra = contents
        if self._writer is None and _regions.find(stem_of(self._name)):
            with contextlib.closing(Reader(self._name, 0.0)) as theirs:
                if theirs.manifest.extents == self._manifest.extents:
                    return None
        self._writer = self._writer or _WriterBesideRay(self._name, self._manifest)

        def fill(slot: Slot) -> bytes:
            memory_of(slot.buffer)[:] = memoryview(tensors).cast("B")
            return extra

        return self._writer.write(lambda: fill, version)

    def close(self, finished: bool) -> None:
        if self._writer:
            self._writer.close(finished=finished)


@dataclass
class _Node:
    mirror: Any = None
    in_flight: Any = None
    version: int = 0
    retry_at: float = 0.0
    warned: bool = False
    has_publisher: bool = False  # of its own, so the relay leaves it alone

    @property
    def ready(self) -> bool:
        return self.in_flight is None and self.retry_at <= time.monotonic() and not self.has_publisher


def _may_run_workers(node: dict[str, Any]) -> bool:
    return any(not resource.startswith(_IMPLICIT_RESOURCES) for resource in node["Resources"])


class Relay:
    """Carry a publisher's versions to the other nodes of a Ray cluster, until it is closed.

    Make it on the publisher's node. `WeightSubscriber(name, ...)` then works on the others too. A version crosses
    to each node once. A slow node skips versions and delays nobody, and one that joins or restarts gets the latest.

    Args:
        name: the publisher's `.name`.
        nodes: says, for an entry of `ray.nodes()`, whether that node gets the weights. By default all do, except
            that a cluster with GPUs or NPUs leaves out the nodes that offer no resource, as its head often does.

    Raises:
        PeerGoneError: this node has no such publisher.
        SharedMemoryError: Ray's object store could outgrow this node's shared memory.
        DevsafeError: Ray is not running in this process, or is reached through Ray Client.
        TypeError: `nodes` is not a function.

    Example:
        After `ray.init()`:

        >>> import ray, torch, devsafe
        >>> from devsafe.relay import Relay
        >>> @ray.remote
        ... def rollout(name):  # on any node
        ...     with devsafe.WeightSubscriber(name, torch.nn.Linear(4, 1), timeout=60) as weights:
        ...         return weights.pull(timeout=60)
        >>> with devsafe.WeightPublisher(torch.nn.Linear(4, 1)) as publisher, Relay(publisher.name):
        ...     version = publisher.publish(700)
        ...     ray.get(rollout.remote(publisher.name))
        700
    """

    def __init__(self, name: str, *, nodes: Callable[[dict[str, Any]], object] | None = None) -> None:
        if nodes is not None and not callable(nodes):
            raise TypeError(
                f'nodes is {nodes!r}. Pass a function, such as lambda node: node["NodeID"] in ids.'
            )
        if ray.util.client.ray.is_connected():
            raise DevsafeError(
                "A Relay cannot work through Ray Client (ray://), whose process is on no node. "
                "Make the publisher and the Relay in an actor, or submit the program as a Ray job."
            )
        if not ray.is_initialized():
            raise DevsafeError("Ray is not running in this process. Call ray.init() before making a Relay.")
        self._home, self._choice = ray.get_runtime_context().get_node_id(), nodes
        self._nodes: dict[str, _Node] = {}
        self._survey()
        if self._nodes:
            _require_room(0)
        self._name, self._reader = name, Reader(name, 0.0)
        self._version, self._contents = 0, None
        self._closed = threading.Event()
        self._is_finished = False  # Otherwise followers on other nodes wait for a restart.
        self._thread = threading.Thread(target=self._run, name="devsafe-relay", daemon=True)
        self._thread.start()

    @property
    def versions(self) -> dict[str, int]:
        """The latest version that has landed on each node that the relay serves, by node id."""
        return {node_id: node.version for node_id, node in self._nodes.items() if not node.has_publisher}

    def _run(self) -> None:
        try:
            try:
                self._relay()
            except PeerGoneError as error:
                self._is_finished = error.closed
            # Nodes that keep up still get the last version.
            if ray.is_initialized():
                self._collect(_GRACE_SECONDS)
                self._send()
                self._collect(_GRACE_SECONDS)
        finally:
            # Whatever stopped the relay, subscribers must hear of it and not go stale.
            nodes, self._nodes, self._contents = self._nodes, {}, None
            self._dismiss(list(nodes.values()), finished=self._is_finished and not self._reader.has_died)
            self._reader.close()

    def _relay(self) -> None:
        surveyed = -math.inf
        while ray.is_initialized():
            if self._closed.is_set():
                return self._fetch(timeout=0.0) if self.versions else None
            if time.monotonic() - surveyed >= _SURVEY_SECONDS:
                self._survey()
                surveyed = time.monotonic()
            # To the publisher, the relay is one subscriber that holds what its slowest node does.
            self._reader.entry.note(min(self.versions.values(), default=self._reader.latest))
            # The object store gets a version only when some node can take it.
            if any(node.ready for node in self._nodes.values()):
                self._fetch(timeout=0.0)
                self._send()
            if any(node.in_flight for node in self._nodes.values()):
                self._collect(timeout=0.01)
            elif any(node.ready for node in self._nodes.values()):
                self._fetch(timeout=0.1)
            else:
                self._closed.wait(0.1)

    def _survey(self) -> None:
        alive = [node for node in ray.nodes() if node["Alive"]]
        choice = self._choice
        if choice is None and any(node["Resources"].keys() & {"GPU", "NPU"} for node in alive):
            choice = _may_run_workers
        chosen = {node["NodeID"] for node in alive if choice is None or choice(node)} - {self._home}
        before = self._nodes
        self._nodes = {node_id: before.get(node_id) or _Node() for node_id in chosen}
        self._dismiss([before[node_id] for node_id in before.keys() - chosen], finished=True)

    def _send(self) -> None:
        for node_id, node in self._nodes.items():
            if node.ready and node.version < self._version:
                node.mirror = node.mirror or self._start_mirror(node_id)
                node.in_flight = node.mirror.write.remote(self._version, self._contents)

    def _fetch(self, timeout: float) -> None:
        try:
            slot = self._reader.pin_from(self._version + 1, time.monotonic() + timeout)
            if slot and self._store_has_room():
                on_host = slot.buffer.cpu()
                if not self._reader.is_readable(slot):  # The publisher ended while its GPU was being read.
                    return
                # Ray copies such a buffer straight into its store.
                contents = pickle.PickleBuffer(memory_of(on_host)), slot.read_extra()
                self._version, self._contents = slot.version, ray.put(contents)
        finally:
            self._reader.unpin()

    def _store_has_room(self) -> bool:
        try:
            _require_room(0)
        except SharedMemoryError as error:
            for node_id in self.versions:
                self._retry_later(node_id, error)
            return False
        return True

    def _start_mirror(self, node_id: str) -> Any:
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        actor = ray.remote(_Mirror).options(num_cpus=0, scheduling_strategy=there)
        return actor.remote(self._name, replace(self._reader.manifest, card=None).encode())

    def _collect(self, timeout: float) -> None:
        busy = {node.in_flight: (node_id, node) for node_id, node in self._nodes.items() if node.in_flight}
        for done in ray.wait(list(busy), num_returns=len(busy), timeout=timeout)[0] if busy else []:
            node_id, node = busy[done]
            node.in_flight = None
            try:
                landed = ray.get(done)
            except ray.exceptions.RayError as error:
                if not isinstance(error, ray.exceptions.RayTaskError):
                    node.mirror, node.version = None, 0
                self._retry_later(node_id, error)
                continue
            if landed is None:
                node.mirror, node.has_publisher = None, True  # Ray ends an actor that has no handle.
            else:
                node.version, node.warned = landed, False

    def _retry_later(self, node_id: str, error: Exception) -> None:
        node = self._nodes[node_id]
        if not node.warned:
            message = f"Weights {self._name!r} did not reach node {node_id}. Retrying. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        node.retry_at, node.warned = time.monotonic() + _SURVEY_SECONDS, True

    def _dismiss(self, nodes: list[_Node], finished: bool) -> None:
        mirrors = [node.mirror for node in nodes if node.mirror]
        if mirrors and ray.is_initialized():
            ray.wait(
                [mirror.close.remote(finished) for mirror in mirrors],
                num_returns=len(mirrors),
                timeout=_GRACE_SECONDS,
            )
            for mirror in mirrors:
                ray.kill(mirror)

    def close(self) -> None:
        """Stop relaying. Subscribers on other nodes keep their weights and get PeerGoneError."""
        self._end(finished=True)

    def _end(self, finished: bool) -> None:
        self._is_finished = finished
        self._closed.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._end(finished=error is None)
