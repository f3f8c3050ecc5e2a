"""NumPy views of pinned memory, which are judged when they are read or written.

Such a view is a subclass of ndarray that does all its work on a plain array. Only views of it are of this class again.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devsafe.sanitizer.hooks import _patches
from devsafe.sanitizer.hooks._tracker import UNSEEN_READS, Memory, Tracker
from devsafe.sanitizer.report._sites import Place, here
from devsafe.sanitizer.rules._order import Access, conflict
from devsafe.sanitizer.rules._regions import Region

_SPECIAL_METHODS = {
    "__bool__",
    "__complex__",
    "__contains__",
    "__float__",
    "__index__",
    "__int__",
    "__dlpack__",
    "__copy__",
    "__deepcopy__",
    "__reduce__",
    "__reduce_ex__",
    "__format__",
    "__repr__",
    "__str__",
}
# By name: the methods and functions that write to their first argument, and those that take only its shape.
_WRITE = {"fill", "put", "setfield", "copyto", "place", "putmask", "put_along_axis", "fill_diagonal"}
_WRITE_AS_METHODS = {"sort", "partition"}
_LOOK = {
    "shape",
    "ndim",
    "size",
    "result_type",
    "can_cast",
    "may_share_memory",
    "shares_memory",
    "iscomplexobj",
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
}


class Mirror(np.ndarray):
    _memory: Memory | None = None
    _start = 0  # the address of the storage's first byte
    _if_unused: Any = None  # the finalizer of a view that was made during a download

    def __array_finalize__(self, parent: object) -> None:
        if isinstance(parent, Mirror) and np.may_share_memory(_plain(self), _plain(parent)):
            self._memory, self._start = parent._memory, parent._start
            parent._note_use()

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _apply(getattr(ufunc, method), args, kwargs, writes_first=method == "at")

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        if function.__name__ in _LOOK:
            self._note_use()
            return function(*_plain(args), **_plain(kwargs))
        return _apply(function, args, kwargs, writes_first=function.__name__ in _WRITE)

    def __getitem__(self, index: Any) -> Any:
        view = self._select(index)
        if isinstance(index, Mirror):
            index._judge(_plain(index), write=False)
        result = _plain(self)[_plain(index)]
        if isinstance(result, np.ndarray) and (not result.size or np.may_share_memory(result, view)):
            return self._view(result)
        self._judge(view, write=False)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        # Which elements an array of indices hits is not worked out, so the checksum judges such a write.
        if all(map(_is_basic, index if isinstance(index, tuple) else (index,))):
            self._judge(self._select(index), write=True)
        self._note_use()
        _apply(_plain(self).__setitem__, (index, value), {})

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        self._note_use()
        return len(_plain(self))

    def _note_use(self) -> None:
        if self._if_unused:
            self._if_unused.detach()

    def _select(self, index: Any) -> np.ndarray:
        """A plain view that holds all that `index` picks."""
        leading = tuple(itertools.takewhile(_is_basic, index if isinstance(index, tuple) else (index,)))
        if any(part is ... for part in leading):
            is_whole = isinstance(index, tuple) and len(leading) < len(index)
            return _plain(self) if is_whole else _plain(self)[leading]
        return _plain(self)[(*leading, ...)]

    def _view(self, array: np.ndarray) -> "Mirror":
        self._note_use()
        return mirror(array, self._memory, self._start)

    def _region(self, array: np.ndarray) -> Region:
        """In bytes. torch has no negative strides, so those are turned round."""
        first = array.ctypes.data - self._start
        first += sum(
            (count - 1) * step for count, step in zip(array.shape, array.strides, strict=True) if step < 0
        )
        return first, (*array.shape, array.itemsize), (*map(abs, array.strides), 1), 1

    def _judge(self, array: np.ndarray, write: bool) -> None:
        self._note_use()
        tracker, memory = _patches.tracker, self._memory
        if tracker and memory and memory.order is tracker.order:
            with tracker.lock:
                tracker.host_access(memory, self._region(array), write, here())
                if not write:
                    _note_followed(tracker, memory)


def mirror(array: np.ndarray, memory: Memory | None, start: int) -> Mirror:
    """`array` lies in `memory`, whose first byte is at the address `start`."""
    view = array.view(Mirror)
    view._memory, view._start = memory, start
    tracker = _patches.tracker
    if tracker and memory and memory.order is tracker.order:
        with tracker.lock:
            if download := conflict(memory, view._region(array), False, None):
                view._if_unused = weakref.finalize(view, _judge_unused, memory, download, here())
                if memory.unread_view:
                    tracker.cannot_see(UNSEEN_READS, memory.unread_view.taken)
    return view


def _judge_unused(memory: Memory, download: Access, made: Place) -> None:
    """Compiled code reads a view unseen, as in `batch[3] = view`. One that is gone before the wait was read so."""
    tracker = _patches.tracker
    if tracker and memory.order is tracker.order and download.tick > download.stream.done:
        with tracker.lock:
            tracker.order.host_race(download, False, made)
            _note_followed(tracker, memory)


def _note_followed(tracker: Tracker, memory: Memory) -> None:
    """A read since the download has been seen, so this is no view that only compiled code reads."""
    if memory.unread_view and tracker.can_see(UNSEEN_READS, memory.unread_view.taken):
        memory.unread_view = None


def _is_basic(part: object) -> bool:
    return (
        part is None or part is ... or (isinstance(part, int | np.integer | slice) and type(part) is not bool)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Mirror):
        return np.ndarray.view(value, np.ndarray)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {name: _plain(item) for name, item in value.items()}
    return value


def _mirrors(value: Any) -> list[Mirror]:
    if type(value) in (list, tuple):
        return [found for item in value for found in _mirrors(item)]
    return [value] if isinstance(value, Mirror) else []


def _apply(function: Callable[..., Any], args: Sequence[Any], kwargs: Any, writes_first: bool = False) -> Any:
    """Call it on plain arrays. It has read them, unless it only gives views of them."""
    written = _mirrors([kwargs.get("out"), args[:1] if writes_first else None])
    given = _mirrors([args, [value for name, value in kwargs.items() if name != "out"]])
    viewed: list[int] = []

    def watched(value: Any) -> Any:
        if type(value) in (list, tuple) and value and isinstance(value[0], np.ndarray):
            return type(value)(map(watched, value))
        for array in [*written, *given] if type(value) is np.ndarray else ():
            if np.may_share_memory(value, _plain(array)):
                if any(array is target for target in written):
                    return array
                viewed.append(id(array))
                return array._view(value)
        return value

    try:
        return watched(function(*_plain(args), **_plain(kwargs)))
    finally:
        for array in written:
            array._judge(_plain(array), write=True)
        for array in given:
            if id(array) not in viewed and not any(array is target for target in written):
                array._judge(_plain(array), write=False)


def _method(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _apply(getattr(np.ndarray, name), args, kwargs, name in _WRITE | _WRITE_AS_METHODS)

    return method


def _property(name: str) -> property:
    """Looking at a view's shape is a use of it, and no read."""

    def get(self: Mirror) -> Any:
        self._note_use()
        return getattr(_plain(self), name)

    return property(get, getattr(np.ndarray, name).__set__)


for _name in ("shape", "size", "ndim", "dtype", "nbytes"):
    setattr(Mirror, _name, _property(_name))
for _name, _value in vars(np.ndarray).items():
    is_public_method = callable(_value) and not _name.startswith("_")
    if (is_public_method or _name in _SPECIAL_METHODS) and _name not in ("setflags", "resize"):
        setattr(Mirror, _name, _method(_name))
