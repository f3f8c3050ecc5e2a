"""Hooks on the ways in which values leave a tensor without an operator."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer.hooks import _effects, _private, _unseen
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import Array, Tracker
from devsafe.sanitizer.report._sites import here
from devsafe.sanitizer.rules._order import unordered

Call = Callable[[], Any]
# torch.tensor([...]) converts its items with operators hidden, hence the three number methods.
_READERS = ("tolist", "__repr__", "__reduce_ex__", "__float__", "__int__", "__index__")


def install() -> None:
    for name in _READERS:
        wrap(torch.Tensor, name, _read)
    wrap(torch.Tensor, "numpy", _numpy)
    wrap(torch.Tensor, "__array__", _plain_array)
    wrap(torch.Tensor, "__dlpack__", _export_dlpack)
    wrap(sys.modules.get("safetensors.torch"), "_to_ndarray", _read)  # It reads through data_ptr().


def _read(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    try:
        return call()
    finally:  # Values that have not arrived may be why it raises.
        _note_read(tracker, tensor)


def _note_read(tracker: Tracker, tensor: torch.Tensor) -> None:
    with tracker.lock, _private.no_torch_function():
        for part in _private.plain_tensors(tensor):
            _effects.read(tracker, part, here())


def _numpy(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    array = call()
    with tracker.lock, _private.no_torch_function():
        memory = tracker.memory(tensor) if tensor.is_cpu and not _private.is_fake(tensor) else None
        if memory is None or array.ctypes.data != tensor.data_ptr():  # force=True has made a copy.
            _note_read(tracker, tensor)
            return array
        storage, place = tensor.untyped_storage(), here()
        is_first = memory not in tracker.checksums.exposed
        tracker.checksums.expose(storage, memory, place)
        if not (any(unordered(memory, None)) or tensor.is_pinned()):
            memory.plain_array = Array(weakref.ref(array), place)
            return array
        if is_first or (memory.unread_view and memory.unread_view.alive() is None):
            memory.unread_view = Array(weakref.ref(array), place)
    from devsafe.sanitizer.hooks._mirrors import mirror  # NumPy is optional.

    return mirror(array, memory, storage.data_ptr())


def _plain_array(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """What NumPy or DLPack makes of it cannot be followed, so taking it counts as the read."""
    result = call()
    _note_read(tracker, tensor)
    with tracker.lock, _private.no_torch_function():
        if memory := tracker.memory(tensor):
            tracker.checksums.expose(tensor.untyped_storage(), memory, here())
            # Nothing says when the user of a DLPack capsule lets go.
            alive = weakref.ref(result) if hasattr(result, "__array_interface__") else lambda: True
            memory.plain_array = Array(alive, here())
    return result


def _export_dlpack(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with _private.no_torch_function():
        on_host = tensor.is_cpu
    return _plain_array(tracker, call, tensor) if on_host else _unseen.hand_over(tracker, call, tensor)
