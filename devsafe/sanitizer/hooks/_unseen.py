"""Hooks on work that reaches a GPU's memory without any operator, so that the summary can list it."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._sites import here

Call = Callable[[], Any]
TRITON = "triton.runtime.jit"


def install() -> None:
    wrap(getattr(sys.modules.get(TRITON), "JITFunction", None), "run", _launch_triton, pause=False)
    wrap(torch.utils.dlpack, "to_dlpack", hand_over)
    wrap(torch, "to_dlpack", hand_over)


def _launch_triton(tracker: Tracker, call: Call, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """A launch that torch dispatches as an operator has been seen, with its reads and writes."""
    with tracker.lock:
        before = _work_issued(tracker)
    result = call()
    with tracker.lock:
        if not kwargs.get("warmup") and _work_issued(tracker) == before:
            tracker.cannot_see(f"the Triton kernel {kernel.__name__}", here())
    return result


def _work_issued(tracker: Tracker) -> int:
    return sum(stream.tick for stream in tracker.order.streams.values())


def hand_over(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = call()
    with tracker.lock, _private.no_torch_function():
        if not tensor.is_cpu:
            tracker.cannot_see("what another library does with the GPU tensor that it was given", here())
    return result
