"""Turns any picklable object into flat buffers, one for each device that its tensors are on, and back.

Buffer 0 is the host's. It ends with a pickle of the object in which each tensor is only a number.
"""

import copyreg
import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from devsafe import _streams
from devsafe._batches import _tensordicts
from devsafe._batches._bus import SMALL_BYTES, Crossing, aligned, is_plain
from devsafe._devices import indexed
from devsafe._errors import DevsafeError

HOST = torch.device("cpu")


class Slot(NamedTuple):
    """Where one tensor lies."""

    buffer: int
    offset: int  # in elements
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Outside:
    """What is kept outside the pickle. The pickle names this class, and loading supplies an instance."""

    def __init__(self, tensors: list[Tensor], devices: Sequence[torch.device], code: list[Any]) -> None:
        self.tensors, self.devices, self.code = tensors, devices, code


class Snapshot(pickle.Pickler):
    """Plans the buffers for `obj`. `devices` and `sizes` describe them, and `write` fills them."""

    def __init__(self, obj: Any) -> None:
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.devices, self.sizes = [HOST], [0]
        self.code: list[Any] = []
        self._tensors: list[Tensor] = []
        self._slots: list[Slot] = []
        self._numbers: dict[Any, int] = {}
        try:
            self.dump(obj)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise DevsafeError(f"share() sends what pickle can send, and pickle refuses: {error}") from error
        self._tail = pickle.dumps(list(map(tuple, self._slots))) + file.getvalue()
        self.tail_bytes = len(self._tail)
        self.sizes[0] += aligned(self.tail_bytes)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, Tensor):
            # A Parameter reduces itself to a plain tensor, which comes back here.
            return NotImplemented if issubclass(cls, torch.nn.Parameter) or obj.is_meta else self._tensor(obj)
        if isinstance(obj, type | types.FunctionType):
            return self._definition(obj)
        if cls is PackedSequence:
            return _packed_sequence, (obj.data, obj.batch_sizes.tolist(), *obj[2:])
        if isinstance(obj, _Place):
            return _device, (Outside, self._buffer_of(obj.device))
        if _tensordicts.is_tensordict(cls) and not isinstance(obj, torch.nn.Module):
            state = _tensordicts.state(obj)
            if state.get("_device") is not None:
                state["_device"] = _Place(indexed(state["_device"]))
            return copyreg.__newobj__, (cls,), state, None, None, _restore_tensordict  # type: ignore[attr-defined]
        return NotImplemented

    def _definition(self, obj: Any) -> Any:
        """Leave what the receiver cannot import to the parcel's own pickler: Ray's sends it by value."""
        if obj.__module__ != "__main__" and "<" not in obj.__qualname__:
            return NotImplemented
        self.code.append(obj)
        return _code, (Outside, len(self.code) - 1)

    def _buffer_of(self, device: torch.device) -> int:
        if device not in self.devices:
            self.devices.append(device)
            self.sizes.append(0)
        return self.devices.index(device)

    def _tensor(self, tensor: Tensor) -> Any:
        buffer, requires_grad = self._buffer_of(tensor.device), tensor.requires_grad and tensor.is_leaf
        if not is_plain(tensor):
            copy = tensor.detach().to(HOST, copy=True)
            # A subclass that does not carry its attributes through `.to` itself still expects them.
            attributes = vars(tensor) if type(copy) is type(tensor) and not vars(copy) else None
            return _special_tensor, (Outside, pickle.dumps(copy), buffer, requires_grad, attributes)
        # Tied weights in a state dict are different tensors over the same memory.
        flags = tensor.is_conj(), tensor.is_neg()
        memory = (buffer, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags)
        if memory not in self._numbers:
            self._numbers[memory] = len(self._slots)
            dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
            offset = self.sizes[buffer] // tensor.itemsize
            self._slots.append(Slot(buffer, offset, tensor.dtype, tuple(tensor.shape), dense.stride()))
            self._tensors.append(tensor)
            self.sizes[buffer] += aligned(tensor.nbytes)
        return _plain_tensor, (Outside, self._numbers[memory], requires_grad, vars(tensor) or None)

    @torch.no_grad()
    def write(self, buffers: list[Tensor]) -> None:
        """Fill the uint8 `buffers`, each on its own device or on the host. They are complete on return."""
        pairs = list(zip(_views(self._slots, buffers), self._tensors, strict=True))
        small = [
            tensor for view, tensor in pairs if view.device != tensor.device and view.nbytes <= SMALL_BYTES
        ]
        on_host = Crossing(small, HOST).finish()
        for view, tensor in pairs:
            view.copy_(on_host.get(id(tensor), tensor))
        buffers[0][-self.tail_bytes :] = torch.frombuffer(bytearray(self._tail), dtype=torch.uint8)
        _wait_for([buffer.device for buffer in buffers])


def read(buffers: list[Tensor], tail_bytes: int, devices: Sequence[torch.device], code: list[Any]) -> Any:
    """The object, with each buffer's tensors copied to its entry in `devices`, complete on return."""
    tail = bytearray(tail_bytes)
    torch.frombuffer(tail, dtype=torch.uint8).copy_(buffers[0][-tail_bytes:])
    file = io.BytesIO(tail)
    slots = [Slot(*fields) for fields in pickle.load(file)]
    views = _views(slots, buffers)
    moved: dict[int, Tensor] = {}
    for device in set(devices):
        bound = (view for view, slot in zip(views, slots, strict=True) if devices[slot.buffer] == device)
        moved |= Crossing([view for view in bound if view.device != device], device).finish()
    tensors = [moved[id(view)] if id(view) in moved else view.clone() for view in views]
    _wait_for([buffer.device for buffer in buffers])
    return _Unpickler(file, Outside(tensors, devices, code)).load()


def _views(slots: list[Slot], buffers: list[Tensor]) -> list[Tensor]:
    typed = {key: buffers[key[0]].view(key[1]) for key in {(slot.buffer, slot.dtype) for slot in slots}}
    views = []
    for slot in slots:
        row = typed[slot.buffer, slot.dtype]
        views.append(row.as_strided(slot.shape, slot.stride, row.storage_offset() + slot.offset))
    return views


def _wait_for(devices: list[torch.device]) -> None:
    for device in filter(_streams.is_card, set(devices)):
        _streams.wait_for_stream(device)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, outside: Outside) -> None:
        super().__init__(file)
        self._outside = outside

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._outside if found is Outside else found


class _Place(NamedTuple):
    """A TensorDict's own record of its device, which must follow its tensors."""

    device: torch.device


def _plain_tensor(outside: Outside, number: int, requires_grad: bool, attributes: Any) -> Tensor:
    return _dress(outside.tensors[number].detach(), requires_grad, attributes)


def _special_tensor(
    outside: Outside, on_host: bytes, buffer: int, requires_grad: bool, attributes: Any
) -> Tensor:
    return _dress(pickle.loads(on_host).to(outside.devices[buffer]), requires_grad, attributes)


def _dress(tensor: Tensor, requires_grad: bool, attributes: dict[str, Any] | None) -> Tensor:
    vars(tensor).update(attributes or {})
    return tensor.requires_grad_() if requires_grad else tensor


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
