"""CUDA graphs. A capture notes each operator with its tensors, and a replay runs them again on the same memory.

A real capture computes nothing. This one has to, for the shapes of the results, so at its end it puts back what was
overwritten and spoils what was made.
"""

import itertools
import threading
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from devsafe.sim.patching import nothing, refusal
from devsafe.sim.runtime.devices import Devices
from devsafe.sim.runtime.driver import unobserved

_SPOILED = 0xFF  # NaN in every float type
_pools = itertools.count(1)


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


@dataclass
class _Node:
    operator: Any
    args: Any
    kwargs: Any
    # By position among the tensors that it returns; None where that is an argument's.
    results: list[Tensor | None]

    def run(self) -> None:
        returned = tree_leaves(self.operator(*self.args, **self.kwargs))
        for work in returned:
            if isinstance(work, torch.ScriptObject):  # a collective's
                torch.distributed.Work.unbox(work).wait()
        for result, value in zip(self.results, _tensors(returned), strict=True):
            if result is not None:
                result.copy_(value)


class _Capture(TorchDispatchMode):
    def __init__(self, generators: list[torch.Generator]) -> None:
        super().__init__()
        self.nodes: list[_Node] = []
        self.failed = False
        self._made: dict[int, Tensor] = {}  # the bytes of each new storage
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}  # those of each older one, with a copy
        self._states = [(generator, generator.get_state()) for generator in generators]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a subclass comes back here with its plain tensors
        inputs = _tensors((args, kwargs))
        with unobserved():
            written = self._prepare(operator, args, kwargs, inputs)
            frozen = tree_map_only(Tensor, _freeze, (args, kwargs))
        returned = operator(*args, **kwargs)
        outputs = _tensors(returned)
        if not any(tensor.is_cuda for tensor in inputs + outputs):
            return returned  # the host's work happens once
        with unobserved():
            known = set(map(_storage, inputs))
            results = [None if _storage(tensor) in known else _alias(tensor) for tensor in outputs]
            fresh = _tensors(results)
            self._made.update({_storage(tensor): _bytes(tensor) for tensor in fresh if tensor.is_cuda})
        if written or fresh:
            self.nodes.append(_Node(operator, frozen[0], frozen[1], results))
        return returned

    def _prepare(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> list[Tensor]:
        """Check the call, and keep what it is about to overwrite. Returns the tensors that it writes."""
        if not any(tensor.is_cuda for tensor in inputs):
            return []
        if operator is torch.ops.aten.copy_.default and any(x.is_cpu and not x.is_pinned() for x in inputs):
            raise RuntimeError(
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned."
            )
        written = _written(operator, args, kwargs)
        for tensor in written:
            if (key := _storage(tensor)) not in self._made and key not in self._overwritten:
                self._overwritten[key] = _bytes(tensor), _bytes(tensor).clone()
        for generator in tree_leaves((args, kwargs)):
            if isinstance(generator, torch.Generator):
                self._states.append((generator, generator.get_state()))
        return written

    def take_back(self) -> None:
        for memory, before in self._overwritten.values():
            memory.copy_(before)
        for memory in self._made.values():
            memory.fill_(_SPOILED)
        for generator, state in reversed(self._states):
            generator.set_state(state)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _alias(tensor: Tensor) -> Tensor:
    """The same memory, whatever the program does to the tensor later. Autograd does not see it as a view."""
    return tensor.data


def _freeze(tensor: Tensor) -> Tensor:
    """A scalar on the host is a kernel's argument, so the graph keeps its value."""
    if tensor.is_cpu and not tensor.dim() and not tensor.is_pinned():
        return tensor.clone()
    return _alias(tensor)


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if torch.Tag.inplace_view in operator.tags or operator is torch.ops.aten.record_stream.default:
        return []
    if operator.namespace == "c10d":  # a collective's schema does not say
        return _tensors((args, kwargs))
    parameters = operator._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
    # Batch norm's does not say that it updates its statistics.
    names = [p.name for p in parameters if p.is_write or p.name.startswith("running_")]
    return _tensors([given.get(name) for name in names])


class GraphBase:
    devices: ClassVar[Devices]
    _capture: _Capture | None = None
    _nodes: list[_Node] | None = None

    def __new__(cls, keep_graph: bool = False, num_rng_states: int = 8) -> Self:
        return super().__new__(cls)

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        if self._nodes is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new instance."
            )
        self._stream = torch.cuda.current_stream()
        if not self._stream.stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if _thread.graph is not None:
            self._refuse_wait()
        self._pool = pool or (next(_pools), 0)
        self._capture, _thread.graph = _Capture(list(self.devices.generators)), self
        self.devices.before_waits(_refuse_wait_in_capture)
        self._capture.__enter__()

    def _refuse_wait(self) -> None:
        if self._capture is not None:
            self._capture.failed = True
        raise self.devices.driver.error("operation not permitted when stream is capturing")

    def capture_end(self) -> None:
        capture, self._capture, _thread.graph = self._capture, None, None
        if capture is None:
            raise RuntimeError("Called CUDAGraph::capture_end without a preceding capture_begin.")
        capture.__exit__(None, None, None)
        with unobserved():
            # None of this work exists on a card, so none of it may race with what the program does next.
            self.devices.synchronize()
            capture.take_back()
            self.devices.synchronize()
        if capture.failed:
            raise self.devices.driver.error("operation failed due to a previous error during capture")
        self._nodes = capture.nodes

    def replay(self) -> None:
        if self._nodes is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if _thread.graph is not None:
            _thread.graph._refuse_wait()
        with unobserved(), torch._C._DisableAutocast(), torch.cuda.device(self._stream.device):
            for node in self._nodes:
                node.run()

    def reset(self) -> None:
        self._nodes = None

    def pool(self) -> tuple[int, int]:
        if self._nodes is None:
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
        return self._nodes is not None

    capture_end_pre = capture_end  # recent releases end a capture in two steps
    capture_end_post = instantiate = enable_debug_mode = register_generator_state = _retain_pool = nothing
    debug_dump = raw_cuda_graph = refusal("A raw CUDA graph", "Use replay()")
    raw_cuda_graph_exec = set_raw_cuda_graph_exec = raw_cuda_graph
    begin_capture_to_if_node = refusal("A conditional node of a CUDA graph", "Use torch.where")
    begin_capture_to_while_node = end_capture_to_conditional_node = begin_capture_to_if_node


def _refuse_wait_in_capture(question: str) -> None:
    if _thread.graph is not None:
        _thread.graph._refuse_wait()
