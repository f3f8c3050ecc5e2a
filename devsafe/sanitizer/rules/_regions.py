"""Whether two views of one storage share a byte."""

from collections.abc import Sequence
from functools import lru_cache

# (offset, shape, strides, itemsize) as torch counts them: in elements.
Region = tuple[int, Sequence[int], Sequence[int], int]
# (first byte, bytes in each unbroken run, (stride, count) from the widest stride down).
_Runs = tuple[int, int, tuple[tuple[int, int], ...]]
_EVERYTHING: Region = (0, (2**62,), (1,), 1)


def whole(nbytes: int) -> Region:
    return (0, (nbytes,), (1,), 1)


def span(region: Region) -> tuple[int, int] | None:
    """The first byte and the length of a region without gaps. None if it has gaps."""
    start, length, steps = _runs(region)
    return None if steps else (start, length)


def overlap(first: Region | None, second: Region | None) -> bool:
    """Exact, so that two columns of one buffer are not taken for the same memory. None is all of the storage."""
    first, second = first or _EVERYTHING, second or _EVERYTHING
    return 0 not in first[1] and 0 not in second[1] and _meet(_runs(first), _runs(second))


@lru_cache(maxsize=8192)
def _runs(region: Region) -> _Runs:
    offset, shape, strides, itemsize = region
    steps = sorted((stride * itemsize, count) for stride, count in zip(strides, shape, strict=True))
    steps = [(stride, count) for stride, count in steps if stride and count > 1]
    length = itemsize
    while steps and steps[0][0] <= length:
        stride, count = steps.pop(0)
        length += stride * (count - 1)
    return offset * itemsize, length, tuple(reversed(steps))


def _extent(runs: _Runs) -> int:
    return runs[1] + sum(stride * (count - 1) for stride, count in runs[2])


def _meet(first: _Runs, second: _Runs) -> bool:
    if first[0] >= second[0] + _extent(second) or second[0] >= first[0] + _extent(first):
        return False
    if first[2] < second[2]:
        first, second = second, first
    if not first[2]:
        return True
    # Cut the widest dimension into rows, and try those that reach into the other's bounds.
    start, length, ((stride, count), *rest) = first
    inner = tuple(rest)
    low = max(0, (second[0] - start - _extent((0, length, inner))) // stride + 1)
    high = min(count, (second[0] + _extent(second) - start - 1) // stride + 1)
    return any(_meet((start + row * stride, length, inner), second) for row in range(low, high))
