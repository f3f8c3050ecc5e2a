"""Hooks on what happens to memory without an operator: resizing, record_stream, constructors and compiled kernels."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer.hooks import _effects, _private
from devsafe.sanitizer.hooks._dispatch import mode
from devsafe.sanitizer.hooks._operators import tensors_in
from devsafe.sanitizer.hooks._patches import paused, wrap
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._sites import here

Call = Callable[[], Any]
COMPILED_CODE = "torch._inductor.output_code"


def install() -> None:
    wrap(torch.UntypedStorage, "resize_", _resize)
    wrap(torch.Tensor, "record_stream", _record_stream)  # FSDP calls it with all modes turned off.
    wrap(torch.Tensor, "__new__", _construct, pause=False)
    wrap(
        getattr(sys.modules.get(COMPILED_CODE), "CompiledFxGraph", None), "__call__", _run_graph, pause=False
    )


def _resize(tracker: Tracker, call: Call, storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    before = storage.nbytes()
    result = call()
    with tracker.lock:
        _effects.resized(tracker, storage, before, here())
    return result


def _record_stream(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    call()
    with tracker.lock, _private.no_torch_function():
        for part in _private.plain_tensors(tensor):
            _effects.record_stream(tracker, part, *args, *kwargs.values())


def _construct(tracker: Tracker, call: Call, kind: type, *args: Any, **kwargs: Any) -> Any:
    """A tensor that has passed through a mode is a plain Tensor for good, so a subclass's must not pass."""
    if kind is torch.Tensor or not mode.is_innermost():
        return call()
    mode.turn_off()
    try:
        tensor = call()
    finally:
        mode.turn_on()
    with paused(), tracker.lock, _private.no_torch_function():
        tracker.memory(tensor, here())
    return tensor


def _run_graph(tracker: Tracker, call: Call, graph: Any, inputs: list[object]) -> Any:
    """Inductor's kernels are no operators, so a whole graph counts as one, unless it orders work by itself."""
    if _private.graph_waits(graph):
        with tracker.lock:
            if tracker.known_cards():
                tracker.cannot_see(
                    "the kernels of a compiled graph that waits for streams or collectives", here()
                )
        return call()
    place, written = here(), _private.written_inputs(graph)
    with paused(), tracker.lock, _private.no_torch_function():
        # Before the call, which empties the list so that the graph can free its inputs.
        uses = [(x, index in written) for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
        _effects.kernel(tracker, uses, (), place)
        del uses
    result = call()
    with paused(), tracker.lock, _private.no_torch_function():
        _effects.kernel(tracker, [], tensors_in(result), place)
    return result
