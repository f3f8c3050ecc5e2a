"""`torch.cuda.CUDAGraph`'s native base. native/graph.h does the capturing and the replaying."""

import itertools
import threading
import weakref
from typing import Any, ClassVar, Self

import torch

from devsafe.sim.patching import nothing, refusal
from devsafe.sim.runtime.devices import Devices
from devsafe.sim.runtime.driver import Driver, unobserved

_pools = itertools.count(1)  # A pool's id is a pair, of which one is such a number and the other 0.


class _Thread(threading.local):
    graph: "GraphBase | None" = None  # the one that this thread is capturing


_thread = _Thread()


def calls(devices: Devices) -> dict[str, Any]:
    GraphBase.devices = devices
    return {
        "_CUDAGraph": GraphBase,
        "_graph_pool_handle": lambda: (0, next(_pools)),
        "_cuda_isCurrentStreamCapturing": lambda: _thread.graph is not None,
    }


def segments(pool: tuple[int, ...]) -> list[dict[str, Any]]:
    """The tensors in a graph's pool, as `memory_snapshot` gives them. `check_input_liveness` asks."""
    with unobserved():
        numbers = torch.ops.devsafe_sim.blocks_in_pool(max(pool[:2]))
    found = []
    for index, address, size in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True):
        block = {"address": address, "size": size, "state": "active_allocated"}
        found.append({"device": index, "address": address, "total_size": size, "blocks": [block]})
    return found


class _Native:
    """Owns a graph of the native code, and so its share of a pool."""

    def __init__(self, driver: Driver, index: int, pool: tuple[int, int]) -> None:
        self.index = index
        self.address = driver.native.sim_begin_capture(index, max(pool))
        weakref.finalize(self, driver.native.sim_delete_graph, self.address).atexit = False


class GraphBase:
    devices: ClassVar[Devices]
    _capture: _Native | None = None
    _native: _Native | None = None  # once the capture has succeeded
    _failed = False

    def __new__(cls, keep_graph: bool = False, num_rng_states: int = 8) -> Self:
        return super().__new__(cls)

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        if self._native is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new instance."
            )
        driver = self.devices.driver
        index, stream = driver.stream(driver.index())
        if not stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if _thread.graph is not None:
            _thread.graph._refuse_wait()
        # A capture's work does not exist on a GPU, so it must not race with what comes before or after it.
        driver.finish_device(index)
        self.devices.before_waits(_refuse_wait_in_capture)
        self._pool = pool if pool and any(pool) else (next(_pools), 0)
        self._capture, self._failed, _thread.graph = _Native(driver, index, self._pool), False, self

    def _refuse_wait(self) -> None:
        self._failed = True
        raise self.devices.driver.error("operation not permitted when stream is capturing")

    def capture_end(self) -> None:
        driver, capture = self.devices.driver, self._capture
        if capture is None:
            raise RuntimeError("Called CUDAGraph::capture_end without a preceding capture_begin.")
        self._capture = _thread.graph = None
        driver.native.sim_stop_capturing()
        driver.finish_device(capture.index)
        driver.native.sim_take_back(capture.address)
        if self._failed:
            raise driver.error("operation failed due to a previous error during capture")
        self._native = capture

    def replay(self) -> None:
        graph = self._native
        if graph is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if _thread.graph is not None:
            _thread.graph._refuse_wait()
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch.ops.devsafe_sim.replay.default(graph.address)

    def reset(self) -> None:
        self._native = None

    def pool(self) -> tuple[int, int]:
        if self._native is None:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    @staticmethod
    def get_currently_capturing_graph() -> "GraphBase":
        if _thread.graph is None:
            raise RuntimeError("The current stream is not currently capturing.")
        return _thread.graph

    def pools(self) -> list[tuple[int, int]]:
        return [GraphBase.pool(self)]

    def _get_rng_state_buffers(self) -> list[torch.Tensor]:
        return []

    @property
    def _has_graph_exec(self) -> bool:
        return self._native is not None

    capture_end_pre = capture_end  # recent releases end a capture in two steps
    capture_end_post = instantiate = enable_debug_mode = register_generator_state = _retain_pool = nothing
    debug_dump = raw_cuda_graph = refusal("A raw CUDA graph", "Use replay()")
    raw_cuda_graph_exec = set_raw_cuda_graph_exec = raw_cuda_graph
    begin_capture_to_if_node = refusal("A conditional node of a CUDA graph", "Use torch.where")
    begin_capture_to_while_node = end_capture_to_conditional_node = begin_capture_to_if_node


def _refuse_wait_in_capture(question: str) -> None:
    if _thread.graph is not None:
        _thread.graph._refuse_wait()
