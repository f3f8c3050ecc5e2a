"""The tensors and the extra state that a source or a target holds at one moment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import getitem, setitem
from typing import Any, NamedTuple

from torch import Tensor, nn

from devsafe._core._backend import is_tiled
from devsafe._core._errors import DevsafeError
from devsafe._core._torch_private import is_wrapper_tensor, layout_guard, local_tensor, metadata_of
from devsafe._core.tensors._freed import is_freed
from devsafe._core.tensors._layout import Box, is_strided
from devsafe._core.tensors._shards import Sharding, is_sharded

EXTRA_KEY = "_extra_state"
# The children through which torch.compile and activation checkpointing hold a module.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
GATHER = (
    "Give the publisher a function that returns the full tensors, as your framework's full state dict "
    "does. It is called once when the publisher is made, and once for each version."
)


class Extra(NamedTuple):
    """An entry that travels as a pickle: extra state, or anything else in a state dict that is no tensor."""

    get: Callable[[], Any]
    set: Callable[[Any], None]

    @classmethod
    def at(cls, mapping: Any, key: Any) -> "Extra":
        return cls(partial(getitem, mapping, key), partial(setitem, mapping, key))


@dataclass(slots=True)
class Contents:
    names: list[str]
    tensors: list[Tensor]  # one for each name; for a DTensor, this rank's shard
    extras: dict[str, Extra]
    all_names: list[str]  # of the tensors and the extras, in the order of state_dict()
    metadata: dict[str, Any]  # each module's, as in a state dict
    sharded: dict[int, Tensor] = field(default_factory=dict)  # the DTensors themselves, by position

    @classmethod
    def of(cls, entries: dict[str, Tensor | Extra], metadata: dict[str, Any]) -> "Contents":
        contents = cls([], [], {}, list(entries), metadata)
        for name, entry in entries.items():
            if isinstance(entry, Extra):
                contents.extras[name] = entry
            else:
                contents.names.append(name)
                contents.tensors.append(entry)
        contents.find_shards()
        return contents

    @classmethod
    def of_mapping(cls, mapping: Mapping[Any, Any]) -> "Contents":
        entries: dict[str, Tensor | Extra] = {}
        _flatten(mapping, "", entries)
        metadata = {unwrapped(f"{path}.")[:-1]: notes for path, notes in metadata_of(mapping).items()}
        return cls.of(entries, metadata)

    def find_shards(self) -> None:
        if set(map(type, self.tensors)) <= {Tensor, nn.Parameter}:
            return
        for position, tensor in enumerate(self.tensors):
            if is_sharded(tensor):
                self.sharded[position] = tensor
                self.tensors[position] = local_tensor(tensor)

    def whole(self, position: int) -> Tensor:
        """The tensor as the model holds it."""
        return self.sharded.get(position, self.tensors[position])

    def box(self, position: int) -> Box | None:
        """The part of the whole tensor that is held here. None if it is not sharded."""
        if position not in self.sharded:
            return None
        return Sharding.of(self.sharded[position]).box(self.names[position])

    def extra_values(self) -> dict[str, Any]:
        return {name: extra.get() for name, extra in self.extras.items()}

    def check_supported(self) -> None:
        for name, tensor in zip(self.names, self.tensors, strict=True):
            _check_supported(name, tensor)


def _flatten(mapping: Any, prefix: str, entries: dict[str, Tensor | Extra]) -> None:
    for key, value in mapping.items():
        name = unwrapped(f"{prefix}{key}")
        if name in entries:
            raise repeated(name)
        if name.endswith(EXTRA_KEY):
            entries[name] = Extra.at(mapping, key)
        elif isinstance(value, Tensor):
            entries[name] = value
        elif isinstance(value, Mapping):
            _flatten(value, name + ".", entries)
        elif isinstance(value, nn.Module):
            raise TypeError(f"{name} is a module. To sync several together, put them in an nn.ModuleDict.")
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


def _check_supported(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise DevsafeError(f"{name} is not initialised. Run one forward pass first.")
    if is_wrapper_tensor(tensor) or hasattr(tensor, "ds_id"):
        raise DevsafeError(f"{name} is a sharded or wrapped tensor ({type(tensor).__name__}). {GATHER}")
    if not is_strided(tensor):
        raise DevsafeError(
            f"{name} is sparse, nested or quantized. Keep its dense parts as buffers, or make it extra state."
        )
    if is_tiled(tensor):
        raise DevsafeError(
            f"{name} is in one of Ascend's tiled formats, such as FRACTAL_NZ, which cannot be copied as bytes. "
            "Convert it with `tensor.data = torch_npu.npu_format_cast(tensor.data, 2)`, or turn NZ weights off "
            "in the engine."
        )
    if tensor.is_meta:
        raise DevsafeError(f"{name} is on the meta device and has no memory. Build it on a real device.")
    if is_freed(tensor):
        raise DevsafeError(
            f"{name} has had its memory freed, as sharding and offloading do. Bring it back first."
        )


class PlanGuard:
    """Tells when a name has changed, or a tensor has been given other memory or another view of it."""

    def __init__(self, contents: Contents) -> None:
        self._names = contents.all_names
        self._shardings = list(map(Sharding.of, contents.sharded.values()))
        self._same_layout = layout_guard(contents.tensors)
        self._addresses = list(map(Tensor.data_ptr, contents.tensors))

    def matches(self, contents: Contents) -> bool:
        return (
            contents.all_names == self._names
            and len(contents.tensors) == len(self._addresses)
            and self._same_layout(*contents.tensors)
            and list(map(Tensor.data_ptr, contents.tensors)) == self._addresses
            and list(map(Sharding.of, contents.sharded.values())) == self._shardings
        )
