"""Carries a publisher's versions to the other nodes of a Ray cluster. Needs Ray."""

import contextlib
import math
import pickle
import threading
import time
import warnings
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from devsafe._errors import DevsafeError, PeerGoneError
from devsafe._weights._channel import Reader, Writer
from devsafe._weights._manifest import Manifest
from devsafe._weights._packing import Block

__all__ = ["Relay"]

# How often to look for new nodes, and how long to leave a node alone after a failure.
_SURVEY_SECONDS = 0.5
# How long closing waits for a node, at each step.
_GRACE_SECONDS = 5.0


class _Mirror:
    """An actor that stands in for the publisher on one node, under its name and with its version numbers."""

    def __init__(self, name: str, manifest: bytes) -> None:
        self._name, self._manifest = name, Manifest.decode(manifest)
        self._writer: Writer | None = None

    def write(self, version: int, contents: Any) -> int:
        data = memoryview(contents).cast("B")
        self._writer = self._writer or Writer(self._name, self._manifest, len(data))

        def fill(block: Block) -> None:
            block.memory[: len(data)] = data

        return self._writer.write(len(data), fill, version)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@dataclass
class _Node:
    mirror: Any = None
    in_flight: Any = None
    version: int = 0
    retry_at: float = 0.0
    warned: bool = False

    @property
    def ready(self) -> bool:
        return self.in_flight is None and self.retry_at <= time.monotonic()


class Relay:
    """Until it is closed, `WeightSubscriber(name, ...)` works on every node. Make it on the publisher's node.

    A version crosses to each node once. A slow node skips versions and delays nobody, and a node that joins
    or restarts gets the latest.
    """

    def __init__(self, name: str) -> None:
        if not ray.is_initialized():
            raise DevsafeError("Ray is not running in this process. Call ray.init() before making a Relay.")
        self._name, self._reader = name, Reader(name, 0.0)
        self._home = ray.get_runtime_context().get_node_id()
        self._nodes: dict[str, _Node] = {}
        self._version, self._contents = 0, None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="devsafe-relay", daemon=True)
        self._thread.start()

    @property
    def versions(self) -> dict[str, int]:
        """The latest version that has landed on each other node, by node id."""
        return {node_id: node.version for node_id, node in self._nodes.items()}

    def _run(self) -> None:
        try:
            with contextlib.suppress(PeerGoneError):
                self._relay()
            # Nodes that keep up still get the last version.
            if ray.is_initialized():
                self._collect(_GRACE_SECONDS)
                self._send()
                self._collect(_GRACE_SECONDS)
        finally:
            # Whatever stopped the relay, subscribers must hear of it and not go stale.
            self._dismiss()
            self._reader.close()

    def _relay(self) -> None:
        surveyed = -math.inf
        while ray.is_initialized():
            if self._closed.is_set():
                return self._fetch(timeout=0.0) if self._nodes else None
            if time.monotonic() - surveyed >= _SURVEY_SECONDS:
                alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {self._home}
                self._nodes = {node_id: self._nodes.get(node_id) or _Node() for node_id in alive}
                surveyed = time.monotonic()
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

    def _send(self) -> None:
        for node_id, node in self._nodes.items():
            if node.ready and node.version < self._version:
                node.mirror = node.mirror or self._start_mirror(node_id)
                node.in_flight = node.mirror.write.remote(self._version, self._contents)

    def _fetch(self, timeout: float) -> None:
        try:
            if slot := self._reader.pin_newer(self._version, timeout):
                # Ray copies such a buffer straight into its store.
                self._version, self._contents = slot.version, ray.put(pickle.PickleBuffer(slot.contents))
        finally:
            self._reader.unpin()

    def _start_mirror(self, node_id: str) -> Any:
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        actor = ray.remote(_Mirror).options(num_cpus=0, scheduling_strategy=there)
        return actor.remote(self._name, self._reader.manifest.encode())

    def _collect(self, timeout: float) -> None:
        busy = {node.in_flight: (node_id, node) for node_id, node in self._nodes.items() if node.in_flight}
        for done in ray.wait(list(busy), num_returns=len(busy), timeout=timeout)[0] if busy else []:
            node_id, node = busy[done]
            node.in_flight = None
            try:
                node.version, node.warned = ray.get(done), False
            except ray.exceptions.RayError as error:
                if not isinstance(error, ray.exceptions.RayTaskError):
                    node.mirror, node.version = None, 0
                if not node.warned:
                    message = f"Weights {self._name!r} did not reach node {node_id}. Retrying. {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
                node.retry_at, node.warned = time.monotonic() + _SURVEY_SECONDS, True

    def _dismiss(self) -> None:
        mirrors = [node.mirror for node in self._nodes.values() if node.mirror]
        self._nodes, self._contents = {}, None
        if mirrors and ray.is_initialized():
            ray.wait(
                [mirror.close.remote() for mirror in mirrors],
                num_returns=len(mirrors),
                timeout=_GRACE_SECONDS,
            )
            for mirror in mirrors:
                ray.kill(mirror)

    def close(self) -> None:
        """Stop relaying. Subscribers on other nodes keep their weights and get PeerGoneError."""
        self._closed.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
