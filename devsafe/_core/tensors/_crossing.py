"""Makes new copies of tensors on another device. Small ones cross the bus together."""

import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from devsafe._core import _backend
from devsafe._core._errors import DevsafeError, MissingDtypeError
from devsafe._core.tensors import _pump
from devsafe._core.tensors._layout import Extent, Layout, aligned, dense_stride, is_plain
from devsafe._core.tensors._pump import SMALL_BYTES, Pump, packs

# Neighbours that agree in these are treated alike, so a long list is examined only once.
_TRAITS = operator.attrgetter("__class__", "layout", "is_nested", "requires_grad", "dtype", "device")


class _Row(NamedTuple):
    """Tensors of one dtype, laid end to end as one. A place for each would cost more than copying it."""

    extent: Extent
    tensors: list[Tensor]
    sizes: list[int]


class Crossing:
    """Starts the copies of `tensors` to `device`, and keeps both ends alive until `finish` has waited.

    `dtype` casts floats, `name` words errors, and `overlap` puts the copies on a side stream.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor],
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        name: Callable[[Tensor], str],
        overlap: bool,
    ) -> None:
        self._device, self._dtype, self._name, self._overlap = device, dtype, name, overlap
        self._sources = list(tensors)
        self._results: dict[int, Tensor] = {}  # by the id of their sources
        self._pumps: dict[torch.device, Pump] = {}
        # What a side stream has made on the target: large results, and bundles that are still packed.
        self._borrowed: list[Tensor] = []
        self._arriving: list[tuple[list[_Row], Tensor]] = []
        small, others = self._sort(self._sources)
        for tensor in others:
            with self._naming(tensor):
                self._send_alone(tensor)
        for source, by_dtype in small.items():
            for rows in self._bundles(by_dtype):
                if len(self._arriving) == 2:
                    self.finish()
                with self._naming(rows[0].tensors[0]):
                    self._send_bundle(rows, source)

    def finish(self) -> dict[int, Tensor]:
        """The complete results, by the id of their sources."""
        for pump in self._pumps.values():
            pump.finish()
        for tensor in self._borrowed:
            tensor.record_stream(_backend.current_stream(self._device))
        for rows, bundle in self._arriving:
            with self._naming(rows[0].tensors[0]):
                _unpack(rows, self._allocate(rows), bundle)
        self._pumps, self._borrowed, self._arriving = {}, [], []
        return self._results

    def _dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        if self._dtype is not None and dtype.is_floating_point:
            return self._dtype
        return dtype

    def _sort(
        self, tensors: list[Tensor]
    ) -> tuple[dict[torch.device, dict[torch.dtype, list]], list[Tensor]]:
        """The tensors to pack, by device and dtype, and the others."""
        small: dict[torch.device, dict[torch.dtype, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        others: list[Tensor] = []
        if len(tensors) == 1:
            return {}, tensors
        traits: Callable[[Tensor], object] = _TRAITS
        if _backend.may_be_tiled():
            traits = _traits_and_tiling
        for _, run in itertools.groupby(tensors, traits):
            alike = list(run)
            first = alike[0]
            can_pack = packs(first.device, first.dtype, self._dtype_for(first.dtype))
            if not can_pack or not self._is_raw_copy(first):
                others += alike
                continue
            if large := [tensor for tensor in alike if tensor.nbytes > SMALL_BYTES]:
                alike = [tensor for tensor in alike if tensor.nbytes <= SMALL_BYTES]
                others += large
            if alike:
                small[first.device][first.dtype] += alike
        return small, others

    def _is_raw_copy(self, tensor: Tensor) -> bool:
        """Whether only bytes have to cross the bus, with nothing for autograd or a subclass to do."""
        tracked = tensor.requires_grad and torch.is_grad_enabled()
        return not tracked and is_plain(tensor) and _crosses_the_bus(tensor.device, self._device)

    def _bundles(self, by_dtype: dict[torch.dtype, list[Tensor]]) -> Iterator[list[_Row]]:
        """The rows of each bundle, which is one chunk at most."""
        layout = Layout()
        rows: list[_Row] = []
        for dtype, tensors in by_dtype.items():
            dtype = self._dtype_for(dtype)
            sizes = list(map(Tensor.numel, tensors))
            for run in runs(sizes, _pump.CHUNK_BYTES // dtype.itemsize):
                shape = torch.Size([sum(sizes[run])])
                if aligned(layout.nbytes) + shape[0] * dtype.itemsize > _pump.CHUNK_BYTES:
                    yield rows
                    layout, rows = Layout(), []
                rows.append(_Row(layout.add(dtype, shape), tensors[run], sizes[run]))
        yield rows

    @contextlib.contextmanager
    def _pumping(self, source: torch.device) -> Iterator[Pump]:
        """The pump for copies from `source`, with their streams current."""
        cards = [device for device in (source, self._device) if _backend.is_card(device)]
        pump = self._pumps.setdefault(cards[-1], Pump(cards[-1]))
        with contextlib.ExitStack() as stack:
            if self._uses_side_stream(pump.card):
                for card in cards:
                    stream = _backend.side_stream(card)
                    if card == source:
                        stream.wait_stream(_backend.current_stream(card))
                    stack.enter_context(_backend.on_stream(card, stream))
            yield pump
            if self._overlap:
                pump.seal()

    def _uses_side_stream(self, card: torch.device) -> bool:
        return self._overlap and _backend.has_streams(card)

    def _send_alone(self, tensor: Tensor) -> None:
        dtype = self._dtype_for(tensor.dtype)
        if self._is_raw_copy(tensor):
            with self._pumping(tensor.device) as pump:
                result = self._empty_like(tensor, dtype)
                pump.copy(result, tensor)
            if self._uses_side_stream(self._device):
                self._borrowed.append(result)
        else:
            result = tensor.to(self._device, dtype)
            # Even a blocking copy between two cards returns before it has run.
            if tensor.device.type == self._device.type and _crosses_the_bus(tensor.device, self._device):
                _backend.mark(self._device)()
        self._results[id(tensor)] = result

    def _empty_like(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        nbytes = tensor.numel() * dtype.itemsize
        # A download goes on without the host only into pinned memory, which is too scarce for a huge tensor.
        if self._overlap and self._device.type == "cpu" and 0 < nbytes <= 2 * _pump.CHUNK_BYTES:
            memory = _backend.staging_buffer(nbytes, tensor.device).untyped_storage()
            result = torch.empty(0, dtype=dtype, device=self._device)
            return result.set_(memory, 0, tensor.shape, dense_stride(tensor))
        return torch.empty_like(tensor, dtype=dtype, device=self._device)

    def _send_bundle(self, rows: list[_Row], source: torch.device) -> None:
        nbytes = aligned(rows[-1].extent.start + rows[-1].extent.nbytes)
        with self._pumping(source) as pump:
            if source.type == "cpu":
                bundle = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
                pump.upload(bundle, functools.partial(_pack, rows))
            else:
                bundle = torch.empty(nbytes, dtype=torch.uint8, device=source)
                _pack(rows, bundle)
                if self._device.type == "cpu":
                    pump.download(bundle, functools.partial(_unpack, rows, self._allocate(rows)))
                    return
                bundle = bundle.to(self._device)
        if self._uses_side_stream(self._device):
            # Unpacked later, so that the many results belong to the stream that will use them.
            self._borrowed.append(bundle)
            self._arriving.append((rows, bundle))
        else:
            _unpack(rows, self._allocate(rows), bundle)

    def _allocate(self, rows: list[_Row]) -> list[list[Tensor]]:
        """Give each result memory of its own, and return flat views of it."""
        flats = []
        for extent, tensors, sizes in rows:
            model = torch.empty(0, dtype=extent.dtype, device=self._device)
            flat = list(map(model.new_empty, sizes))
            self._results.update(zip(map(id, tensors), flat, strict=True))
            for position, tensor in enumerate(tensors):
                if tensor.ndim != 1:
                    result = torch.empty_like(tensor, dtype=extent.dtype, device=self._device)
                    self._results[id(tensor)], flat[position] = result, _flat(result)
            flats.append(flat)
        return flats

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
            if _backend.lacks(self._device, dtype := self._dtype_for(tensor.dtype)):
                raise MissingDtypeError(
                    f"Cannot move {found} to {self._device}, which has no {dtype}. "
                    "Cast floats with dtype=torch.float32, or pass skip=."
                ) from error
            raise DevsafeError(f"Cannot move {found} to {self._device}: {error}") from error


def _traits_and_tiling(tensor: Tensor) -> object:
    return _TRAITS(tensor), _backend.is_tiled(tensor)


@functools.cache
def _crosses_the_bus(source: torch.device, target: torch.device) -> bool:
    """Whether this is a copy to, from or between the cards of one backend that can be waited for."""
    ends = [device for device in (source, target) if device.type != "cpu"]
    return source != target and ends[0].type == ends[-1].type and _backend.can_wait(ends[0])


def runs(sizes: list[int], limit: int) -> Iterator[slice]:
    """Cut `sizes` into runs that add up to `limit` at most. A larger size is a run of its own."""
    start = total = 0
    if sum(sizes) > limit:
        for position, size in enumerate(sizes):
            if total + size > limit and position > start:
                yield slice(start, position)
                start, total = position, 0
            total += size
    yield slice(start, len(sizes))


def _flat(tensor: Tensor) -> Tensor:
    """The elements in one dimension, in the order in which `.to` would lay them out."""
    if not tensor.is_contiguous():
        stride = dense_stride(tensor)
        tensor = tensor.permute(sorted(range(tensor.dim()), key=stride.__getitem__, reverse=True))
    return tensor.reshape(-1)


def _pack(rows: list[_Row], bundle: Tensor) -> None:
    for extent, tensors, _ in rows:
        flat = [tensor if tensor.ndim == 1 else _flat(tensor) for tensor in tensors]
        # Always with `out`, which autocast leaves alone.
        if extent.dtype == flat[0].dtype:
            torch.cat(flat, out=extent.view(bundle))
        else:
            extent.view(bundle).copy_(torch.cat(flat, out=flat[0].new_empty(0)))


def _unpack(rows: list[_Row], flats: list[list[Tensor]], bundle: Tensor) -> None:
    """On a card this is one kernel for each row."""
    for (extent, _, sizes), flat in zip(rows, flats, strict=True):
        if extent.nbytes:
            torch.split_with_sizes_copy(extent.view(bundle), sizes, out=flat)
