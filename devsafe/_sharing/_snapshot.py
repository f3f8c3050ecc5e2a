"""Turns any picklable object into flat buffers, one for each device that its tensors are on, and back.

Buffer 0 is the host's. It ends with two pickles: each tensor's place, as (buffer, offset in elements, dtype,
shape, stride), and then the object, in which each tensor is only a number. Stored parcels name `Outside` and
the functions that follow it, so those must stay in this module.
"""

import copyreg
import io
import pickle
import types
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from devsafe._core._backend import HOST, cards_in_use, indexed, lacks, mark, wait_for_cards
from devsafe._core._errors import DevsafeError
from devsafe._core.batches import _tensordicts
from devsafe._core.batches._walk import Walk, path
from devsafe._core.tensors._bytes import memory_of
from devsafe._core.tensors._copier import Copier, Route
from devsafe._core.tensors._freed import is_freed
from devsafe._core.tensors._layout import Extent, Layout, aligned, dense_stride, identity, is_plain
from devsafe._sharing import _hidden


class Snapshot(pickle.Pickler):
    """Plans the buffers for `obj`. `devices` and `sizes` describe them, and `write` fills them."""

    def __init__(self, obj: Any) -> None:
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._obj = obj
        self.code: list[Any] = []  # classes and functions that a receiver cannot import
        self._layouts = {HOST: Layout()}  # one for each buffer
        self._tensors: list[Tensor] = []
        self._places: list[tuple] = []  # each tensor's, as it is stored
        self._numbers: dict[Hashable, int] = {}  # each tensor's position in those lists
        self._routes: dict[int, list[Route]] = defaultdict(list)  # by buffer
        # Pickling may read any memory, such as an array over a download that has not landed.
        _wait_for_writers()
        try:
            with _hidden.noting(self._buffer_of):
                self.dump(obj)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise DevsafeError(f"share() sends what pickle can send, and pickle refuses: {error}") from error
        self._tail = pickle.dumps(self._places) + file.getvalue()
        self.tail_bytes = len(self._tail)
        self.devices = list(self._layouts)
        self.sizes = [aligned(layout.nbytes) for layout in self._layouts.values()]
        self.sizes[0] += aligned(self.tail_bytes)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, Tensor):
            if is_freed(obj):
                raise DevsafeError(
                    f"Cannot share {self._path_of(obj)}: it has had its memory freed, as sharding and "
                    "offloading do. Bring it back first, or leave it out."
                )
            # A Parameter reduces itself to a plain tensor, which comes back here.
            if issubclass(cls, torch.nn.Parameter) or obj.is_meta:
                return NotImplemented
            return self._tensor(obj)
        if isinstance(obj, type | types.FunctionType):
            return self._definition(obj)
        if cls is PackedSequence:
            return _packed_sequence, (obj.data, obj.batch_sizes.tolist(), *obj[2:])
        if isinstance(obj, torch.Generator):
            # Its state is a tensor that must stay on the host.
            return pickle.loads, (pickle.dumps(obj),)
        if isinstance(obj, _OwnDevice):
            return _device, (Outside, self._buffer_of(obj.device))
        if _tensordicts.is_tensordict(cls) and not isinstance(obj, torch.nn.Module):
            state = _tensordicts.state(obj)
            if state.get("_device") is not None:
                state["_device"] = _OwnDevice(indexed(state["_device"]))
            return copyreg.__newobj__, (cls,), state, None, None, _restore_tensordict  # type: ignore[attr-defined]
        return NotImplemented

    def _path_of(self, tensor: Tensor) -> str:
        for place, found in Walk(self._obj).places().items():
            if found is tensor:
                return path(place)
        return f"a tensor of shape {tuple(tensor.shape)}"

    def _definition(self, obj: Any) -> Any:
        """Leave what the receiver cannot import to the parcel's own pickler: Ray's sends it by value."""
        if obj.__module__ != "__main__" and "<" not in obj.__qualname__:
            return NotImplemented
        self.code.append(obj)
        return _code, (Outside, len(self.code) - 1)

    def _buffer_of(self, device: torch.device) -> int:
        self._layouts.setdefault(device, Layout())
        return list(self._layouts).index(device)

    def _tensor(self, tensor: Tensor) -> Any:
        buffer, requires_grad = self._buffer_of(tensor.device), tensor.requires_grad and tensor.is_leaf
        if not is_plain(tensor):
            copy = tensor.detach().to(HOST, copy=True)
            attributes = None
            # A subclass that does not carry its attributes through `.to` itself still expects them.
            if type(copy) is type(tensor) and not vars(copy):
                attributes = vars(tensor)
            return _special_tensor, (Outside, pickle.dumps(copy), buffer, requires_grad, attributes)
        number = self._numbers.setdefault(identity(tensor), len(self._tensors))
        if number == len(self._tensors):
            self._tensors.append(tensor)
            extent = self._layouts[tensor.device].add(tensor.dtype, tensor.shape, dense_stride(tensor))
            self._routes[buffer].append(Route(extent, number))
            offset = extent.start // tensor.itemsize
            self._places.append((buffer, offset, extent.dtype, tuple(extent.shape), extent.stride))
        return _plain_tensor, (Outside, number, requires_grad, vars(tensor) or None)

    def write(self, buffers: list[Tensor]) -> None:
        """Fill the uint8 `buffers`, each on its own device or on the host. They are complete on return."""
        _wait_for_writers()  # An object may have started a copy while it was being pickled.
        for number, buffer in enumerate(buffers):
            Copier(self._routes[number], self._tensors, buffer.device).pack(self._tensors, buffer)
        memory_of(buffers[0])[-self.tail_bytes :] = self._tail


def _wait_for_writers() -> None:
    # Waiting for a whole GPU includes NCCL's streams, where a posted receive may be waiting for this very parcel.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for card in cards_in_use():
            mark(card)()
    else:
        wait_for_cards()


def read(
    buffers: list[Tensor],
    tail_bytes: int,
    homes: dict[torch.device, torch.device],
    code: list[Any],
    *,
    hidden_on_host: bool,
) -> Any:
    """The object, complete on return. `homes` maps each buffer's device in the sender to the one to use.

    Tensors that an object has serialised by itself go to their homes too, unless `hidden_on_host`.
    """
    file = io.BytesIO(memory_of(buffers[0])[-tail_bytes:])
    devices = list(homes.values())
    tensors: list[Tensor] = []
    routes = defaultdict(list)  # by buffer
    for buffer, offset, dtype, shape, stride in pickle.load(file):
        if lacks(devices[buffer], dtype):
            raise DevsafeError(
                f"The parcel holds a {dtype} tensor of shape {shape}, and {devices[buffer]} has no such dtype. "
                'Call devsafe.move(parcel.open("cpu"), device, dtype=torch.float32).'
            )
        extent = Extent(dtype, torch.Size(shape), stride, offset * dtype.itemsize)
        routes[buffer].append(Route(extent, len(tensors)))
        tensors.append(torch.empty_strided(shape, stride, dtype=dtype, device=devices[buffer]))
    for number, memory in enumerate(buffers):
        if devices[number].type != "meta":
            Copier(routes[number], tensors, memory.device).unpack(memory, tensors)
    with _hidden.placing(dict.fromkeys(homes, HOST) if hidden_on_host else homes):
        return _Unpickler(file, Outside(tensors, devices, code)).load()


class _OwnDevice(NamedTuple):
    """A TensorDict's own record of its device, which must follow its tensors."""

    device: torch.device


class Outside(NamedTuple):
    """What is kept outside the pickle. The pickle names this class, and loading supplies an instance."""

    tensors: list[Tensor]
    devices: list[torch.device]
    code: list[Any]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, outside: Outside) -> None:
        super().__init__(file)
        self._outside = outside

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._outside if found is Outside else found


def _plain_tensor(outside: Outside, number: int, requires_grad: bool, attributes: Any) -> Tensor:
    return _with_attributes(outside.tensors[number].detach(), requires_grad, attributes)


def _special_tensor(
    outside: Outside, on_host: bytes, buffer: int, requires_grad: bool, attributes: Any
) -> Tensor:
    return _with_attributes(pickle.loads(on_host).to(outside.devices[buffer]), requires_grad, attributes)


def _with_attributes(tensor: Tensor, requires_grad: bool, attributes: dict[str, Any] | None) -> Tensor:
    vars(tensor).update(attributes or {})
    if requires_grad:
        tensor.requires_grad_()
    return tensor


def _packed_sequence(data: Tensor, batch_sizes: list[int], *indices: Any) -> PackedSequence:
    return PackedSequence(data, torch.tensor(batch_sizes, device=HOST), *indices)


def _device(outside: Outside, buffer: int) -> torch.device:
    return outside.devices[buffer]


def _code(outside: Outside, number: int) -> Any:
    return outside.code[number]


def _restore_tensordict(tensordict: Any, state: dict[str, Any]) -> None:
    vars(tensordict).update(state)
    _tensordicts.relabel(tensordict, state.get("_device"))
    _tensordicts.relock(tensordict)
