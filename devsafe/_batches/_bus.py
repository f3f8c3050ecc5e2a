"""Carries tensors to a device. Small ones are packed, and cross the bus in one copy."""

import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from devsafe import _streams
from devsafe._errors import DevsafeError

# Above this size a tensor's own copy costs less than packing it.
SMALL_BYTES = 256 * 2**10
# The most pinned memory that one call holds. torch's pinned allocator hands the same block to the next call.
BUNDLE_BYTES = 64 * 2**20
ALIGNMENT = 64

# Neighbours that agree in these are treated alike, so a long list is examined only once.
_TRAITS = operator.attrgetter("__class__", "layout", "is_nested", "requires_grad", "dtype", "device")
# The dtypes that every backend can concatenate.
_PACKED_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than a dtype, a shape and strided memory."""
    ordinary = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return ordinary and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


@dataclass
class _Group:
    """Tensors of one dtype that lie end to end in a bundle."""

    dtype: torch.dtype  # on arrival
    start: int
    tensors: list[Tensor]
    sizes: list[int]

    def view(self, bundle: Tensor) -> Tensor:
        return bundle[self.start : self.start + sum(self.sizes) * self.dtype.itemsize].view(self.dtype)


@dataclass
class _Bundle:
    source: torch.device
    groups: list[_Group] = field(default_factory=list)
    nbytes: int = 0
    packed: Any = None
    arrived: Any = None


class Crossing:
    """Starts the copies of `tensors` to `device`, and keeps both ends alive until `finish` has waited."""

    def __init__(
        self,
        tensors: Iterable[Tensor],
        device: torch.device,
        dtype: torch.dtype | None = None,
        *,
        name: Callable[[Tensor], str] = lambda tensor: "a tensor",
        overlap: bool = False,
    ) -> None:
        self._device, self._dtype, self._name = device, dtype, name
        self._results: dict[int, Tensor] = {}
        self._bundles: list[_Bundle] = []
        self._cards: dict[torch.device, None] = {}  # those whose current stream has work of ours
        self._events: list[Any] = []
        self._held: list[Tensor] = []
        self._from_side_stream: list[Tensor] = []
        small, others = self._sort(tensors)
        for tensor in others:
            with self._naming(tensor):
                self._send_alone(tensor, overlap)
        waiting = self._plan(small)
        while waiting:
            bundle = waiting.pop()  # A finished bundle must be let go, or its pinned block is not reused.
            if sum(sent.nbytes for sent in self._bundles) + bundle.nbytes > BUNDLE_BYTES:
                self.finish()
            self._send_bundle(bundle, overlap)

    def finish(self) -> dict[int, Tensor]:
        """The complete results, by the id of their sources."""
        for event in self._events:
            event.synchronize()
        for tensor in self._from_side_stream:
            tensor.record_stream(_streams.current_stream(self._device))
        # A card unpacks in stream order, so one wait covers both steps. The host must wait first.
        if _streams.is_card(self._device):
            self._unpack()
        for card in self._cards:
            _streams.wait_for_stream(card)
        if not _streams.is_card(self._device):
            self._unpack()
        self._bundles, self._cards, self._events, self._held, self._from_side_stream = [], {}, [], [], []
        return self._results

    def _dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype if self._dtype is not None and dtype.is_floating_point else dtype

    def _sort(self, tensors: Iterable[Tensor]) -> tuple[dict[Any, list[Tensor]], list[Tensor]]:
        """The tensors to pack, by device and dtype, and the others."""
        small: dict[Any, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for _, run in itertools.groupby(tensors, _TRAITS):
            alike = list(run)
            first = alike[0]
            if first.dtype in _PACKED_DTYPES and self._is_raw_copy(first):
                if large := [x for x in alike if x.nbytes > SMALL_BYTES]:
                    alike = [x for x in alike if x.nbytes <= SMALL_BYTES]
                small[first.device, first.dtype] += alike
                others += large
            else:
                others += alike
        if sum(map(len, small.values())) == 1:
            return {}, others + [tensor for group in small.values() for tensor in group]
        return {key: group for key, group in small.items() if group}, others

    def _is_raw_copy(self, tensor: Tensor) -> bool:
        """Whether only bytes have to cross the bus, with nothing for autograd or a subclass to do."""
        tracked = tensor.requires_grad and torch.is_grad_enabled()
        return not tracked and is_plain(tensor) and _crosses_the_bus(tensor.device, self._device)

    def _plan(self, small: dict[Any, list[Tensor]]) -> list[_Bundle]:
        bundles: dict[torch.device, list[_Bundle]] = {}
        for (source, dtype), tensors in small.items():
            filled = bundles.setdefault(source, [_Bundle(source)])
            dtype = self._dtype_for(dtype)
            sizes = list(map(Tensor.numel, tensors))
            for start, stop in _runs(sizes, BUNDLE_BYTES // dtype.itemsize):
                nbytes = aligned(sum(sizes[start:stop]) * dtype.itemsize)
                if filled[-1].nbytes + nbytes > BUNDLE_BYTES:
                    filled.append(_Bundle(source))
                filled[-1].groups.append(
                    _Group(dtype, filled[-1].nbytes, tensors[start:stop], sizes[start:stop])
                )
                filled[-1].nbytes += nbytes
        return [bundle for filled in bundles.values() for bundle in filled]

    def _send_alone(self, tensor: Tensor, overlap: bool) -> None:
        dtype = self._dtype_for(tensor.dtype)
        if overlap and self._is_raw_copy(tensor):
            # torch applies these two flags on the host without waiting for the copy.
            source = tensor.resolve_conj().resolve_neg()
            self._held.append(source)
            self._results[id(tensor)] = self._start(
                source.device, lambda: source.to(self._device, dtype, non_blocking=True), overlap
            )
            return
        self._results[id(tensor)] = tensor.to(self._device, dtype)
        # Even a blocking copy between two cards returns before it has run.
        if tensor.device.type == self._device.type and _crosses_the_bus(tensor.device, self._device):
            self._cards[self._device] = None

    def _send_bundle(self, bundle: _Bundle, overlap: bool) -> None:
        with self._naming(bundle.groups[0].tensors[0]):
            bundle.packed = _buffer(bundle.nbytes, bundle.source, self._device)
        for group in bundle.groups:
            with self._naming(group.tensors[0]):
                _pack(group, bundle.packed)

        def copy() -> Tensor:
            return _buffer(bundle.nbytes, self._device, bundle.source).copy_(bundle.packed, non_blocking=True)

        with self._naming(bundle.groups[0].tensors[0]):
            bundle.arrived = self._start(bundle.source, copy, overlap)
        self._bundles.append(bundle)

    def _start(self, source: torch.device, copy: Callable[[], Tensor], overlap: bool) -> Tensor:
        """Run a non-blocking `copy`, and note what must be waited for."""
        cards = [device for device in (source, self._device) if _streams.is_card(device)]
        if not overlap or not _streams.has_streams(cards[0]):
            self._cards[cards[-1]] = None
            return copy()
        if _streams.is_card(source):
            _streams.side_stream(source, "copy").wait_stream(_streams.current_stream(source))
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(_streams.on_side_stream(card, "copy")) for card in cards]
            result = copy()
            self._events.append(streams[-1].record_event())
        if _streams.is_card(self._device):
            self._from_side_stream.append(result)
        return result

    def _unpack(self) -> None:
        for bundle in self._bundles:
            for group in bundle.groups:
                with self._naming(group.tensors[0]):
                    results = _unpack(group, bundle.arrived)
                self._results.update(zip(map(id, group.tensors), results, strict=True))

    @contextlib.contextmanager
    def _naming(self, tensor: Tensor) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            # Callers catch this type to retry with a smaller batch.
            error.add_note(f"Raised while moving {self._name(tensor)} to {self._device}.")
            raise
        except (RuntimeError, TypeError, AssertionError) as error:
            found = f"{self._name(tensor)} ({tensor.device}, {tensor.dtype})"
            raise DevsafeError(f"Cannot move {found} to {self._device}: {error}") from error


@functools.cache
def _crosses_the_bus(source: torch.device, target: torch.device) -> bool:
    """Whether this is a copy to, from or between the cards of one backend that can be waited for."""
    kinds = {source.type, target.type} - {"cpu"}
    if source == target or len(kinds) != 1 or "meta" in kinds:
        return False
    return hasattr(getattr(torch, kinds.pop(), None), "synchronize")


def _runs(sizes: list[int], limit: int) -> Iterator[tuple[int, int]]:
    """Cut `sizes` into runs that each add up to `limit` at most."""
    start = total = 0
    for position, size in enumerate(sizes if sum(sizes) > limit else ()):
        if total + size > limit:
            yield start, position
            start, total = position, 0
        total += size
    yield start, len(sizes)


def _buffer(nbytes: int, device: torch.device, other_end: torch.device) -> Tensor:
    if not _streams.is_card(device) and _streams.has_streams(other_end):
        # Pinning makes a context on the current card. If nothing can be pinned, plain memory works too.
        with torch.get_device_module(other_end.type).device(other_end), contextlib.suppress(RuntimeError):
            return torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=True)
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """The elements as one row, in the order in which `.to` would lay them out."""
    if not tensor.is_contiguous():
        strides = torch.empty_like(tensor, device="meta").stride()
        tensor = tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))
    return tensor.reshape(-1)


def _pack(group: _Group, bundle: Tensor) -> None:
    rows = [tensor if tensor.ndim == 1 else _in_memory_order(tensor) for tensor in group.tensors]
    if group.dtype == rows[0].dtype:
        torch.cat(rows, out=group.view(bundle))
    else:
        group.view(bundle).copy_(torch.cat(rows))


def _unpack(group: _Group, bundle: Tensor) -> list[Tensor]:
    """Give each tensor memory of its own. On a card this is one kernel for the whole group."""
    packed = group.view(bundle)
    rows = list(map(packed.new_empty, group.sizes))
    results = list(rows)
    for position, tensor in enumerate(group.tensors):
        if tensor.ndim != 1:
            results[position] = torch.empty_like(tensor, dtype=packed.dtype, device=packed.device)
            rows[position] = _in_memory_order(results[position])
    if packed.numel():
        torch.split_with_sizes_copy(packed, group.sizes, out=rows)
    return results
