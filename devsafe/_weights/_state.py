"""The tensors and the extra state that a mapping, or any other source or target, holds at one moment."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import getitem, setitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from devsafe._core._backend import is_tiled
from devsafe._core._errors import DevsafeError
from devsafe._core._torch_private import is_wrapper_tensor, layout_guard, local_tensor
from devsafe._core.tensors._layout import Box
from devsafe._core.tensors._shards import Sharding, is_sharded

EXTRA_KEY = "_extra_state"
# The children through which torch.compile and activation checkpointing hold a module.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
ORDINARY = frozenset({Tensor, nn.Parameter})
GATHER = (
    "Give the publisher a function that returns the full tensors, as your framework's full state dict "
    "does. It is called once when the publisher is made, and once for each version."
)


class Extra(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


class Contents(NamedTuple):
    names: list[str]
    tensors: list[Tensor]  # one for each name; for a DTensor, this rank's shard
    extras: dict[str, Extra]
    sharded: dict[int, Tensor]  # the DTensors themselves, by position

    @classmethod
    def of(cls, names: list[str], tensors: list[Tensor], extras: dict[str, Extra]) -> "Contents":
        sharded = {}
        if not set(map(type, tensors)) <= ORDINARY:
            sharded = {position: tensor for position, tensor in enumerate(tensors) if is_sharded(tensor)}
        for position, tensor in sharded.items():
            tensors[position] = local_tensor(tensor)
        return cls(names, tensors, extras, sharded)

    @classmethod
    def of_mapping(cls, mapping: Mapping[Any, Any]) -> "Contents":
        tensors: dict[str, Tensor] = {}
        extras: dict[str, Extra] = {}
        _walk(mapping, "", tensors, extras)
        return cls.of(list(tensors), list(tensors.values()), extras)

    @property
    def all_names(self) -> list[str]:
        """Those of the tensors and of the extra state."""
        return [*self.names, *self.extras]

    def shape(self, position: int) -> torch.Size:
        """That of the whole tensor."""
        return self.sharded.get(position, self.tensors[position]).shape

    def box(self, position: int) -> Box | None:
        """The part of the whole tensor that is held here. None if it is not sharded."""
        if position not in self.sharded:
            return None
        return Sharding.of(self.sharded[position]).box(self.names[position])

    def extra_values(self) -> dict[str, Any]:
        return {name: extra.get() for name, extra in self.extras.items()}

    def check_supported(self) -> None:
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if problem := _unsupported(tensor):
                raise DevsafeError(f"{name} {problem}")


def _walk(mapping: Any, prefix: str, tensors: dict[str, Tensor], extras: dict[str, Extra]) -> None:
    for key, value in mapping.items():
        name = unwrapped(f"{prefix}{key}")
        if name in tensors:
            raise repeated(name)
        if name.endswith(EXTRA_KEY):
            extras[name] = Extra(partial(getitem, mapping, key), partial(setitem, mapping, key))
        elif isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, Mapping):
            _walk(value, name + ".", tensors, extras)
        elif value is not None:
            raise TypeError(
                f"{name} is a {type(value).__name__}. Make it a tensor, or end its key with {EXTRA_KEY!r}."
            )


def repeated(name: str) -> DevsafeError:
    return DevsafeError(f"Two entries are both called {name!r}. Rename one.")


def unwrapped(name: str) -> str:
    for wrapper in WRAPPED:
        name = name.replace(wrapper + ".", "")
    return name


def _unsupported(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "is not initialised. Run one forward pass first."
    if is_wrapper_tensor(tensor) or hasattr(tensor, "ds_id"):
        return f"is a sharded or wrapped tensor ({type(tensor).__name__}). {GATHER}"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "is sparse, nested or quantized. Keep its dense parts as buffers, or make it extra state."
    if is_tiled(tensor):
        return (
            "is in one of Ascend's tiled formats, such as FRACTAL_NZ, which cannot be copied as bytes. Convert it "
            "with `tensor.data = torch_npu.npu_format_cast(tensor.data, 2)`, or turn NZ weights off in the engine."
        )
    if tensor.is_meta:
        return "is on the meta device and has no memory. Call to_empty(device=...) on the module first."
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        return "has had its memory freed, as sharding and offloading do. Bring it back first."
    return None


class Fingerprint:
    """Tells when a name has changed, or a tensor has been given other memory or another view of it."""

    def __init__(self, contents: Contents) -> None:
        self._names, self._extras = contents.names, set(contents.extras)
        self._shardings = list(map(Sharding.of, contents.sharded.values()))
        self._same_layout = layout_guard(contents.tensors)
        self._addresses = list(map(Tensor.data_ptr, contents.tensors))

    def matches(self, contents: Contents) -> bool:
        return (
            (contents.names is self._names or contents.names == self._names)
            and contents.extras.keys() == self._extras
            and self._same_layout(*contents.tensors)
            and list(map(Tensor.data_ptr, contents.tensors)) == self._addresses
            and list(map(Sharding.of, contents.sharded.values())) == self._shardings
        )
