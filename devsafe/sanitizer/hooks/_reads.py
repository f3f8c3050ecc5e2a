"""Hooks on the ways in which values leave a tensor without an operator."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._hooks import wrap
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._sites import here

Call = Callable[[], Any]
# torch.tensor([...]) converts its items with operators hidden, hence the three number methods.
_READERS = ("tolist", "__repr__", "__reduce_ex__", "__float__", "__int__", "__index__")


def install() -> None:
    for name in _READERS:
        wrap(torch.Tensor, name, _read)
    wrap(torch.Tensor, "numpy", _expose)
    wrap(torch.Tensor, "__dlpack__", _export_dlpack)
    wrap(sys.modules.get("safetensors.torch"), "_to_ndarray", _read)  # It reads through data_ptr().


def _read(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = call()
    with tracker.lock, _private.no_torch_function():
        for part in _private.plain_tensors(tensor):
            tracker.read(part, here())
    return result


def _expose(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _read(tracker, call, tensor)
    with tracker.lock, _private.no_torch_function():
        if tensor.is_cpu and (memory := tracker.memory(tensor)):
            tracker.arrays.expose(tensor.untyped_storage(), memory, here())
    return result


def _export_dlpack(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with _private.no_torch_function():
        on_host = tensor.is_cpu
    return _expose(tracker, call, tensor) if on_host else call()
