"""Finds the tensors and the extra state that a module, mapping or TensorDict holds right now."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, compress
from operator import getitem, setitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from devsafe._errors import DevsafeError
from devsafe._torch_private import is_wrapper_tensor, layout_guard, module_tables, unsaved_buffers

Weights = nn.Module | Mapping[str, Any]

_EXTRA = "_extra_state"
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_GATHER = (
    "Gather the full tensors into a dict on every rank, with DTensor.full_tensor() or your framework's "
    "full state dict. Pass that dict, and update it before each publish."
)


class Extra(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


class State:
    """After `read`, `names` matches the tensors that it gave, and `extras` reaches the extra state."""

    def __init__(self, root: Weights) -> None:
        if not isinstance(root, nn.Module | Mapping):
            raise TypeError(
                f"Expected an nn.Module, a mapping of tensors or a TensorDict, not {type(root).__name__}."
            )
        self.root = root
        self.names: list[str] = []
        self.extras: dict[str, Extra] = {}
        self._modules: list[nn.Module] = []
        self._outline: object = None
        self._is_tensor: list[bool] = []
        self._is_module: list[bool] = []
        tensors = self.read()
        if not tensors and not self.extras:
            raise ValueError(f"This {type(root).__name__} holds no tensors, so there is nothing to sync.")
        check_supported(self.names, tensors)
        if isinstance(root, nn.Module):
            self._check_complete(root, tensors)

    def read(self) -> list[Tensor]:
        if not isinstance(self.root, nn.Module):
            found: dict[str, Tensor] = {}
            self.extras = {}
            self._walk_mapping(self.root, "", found)
            self.names = list(found)
            return list(found.values())
        # Naming every tensor would cost more than copying a small one, so first see if the tree has changed.
        outline, values = self._survey()
        if outline != self._outline:
            self._outline = None
            self.names, self.extras, self._modules, self._is_tensor, self._is_module = [], {}, [], [], []
            self._walk_module(self.root, "")
            self._outline, values = self._survey()
        return list(compress(values, self._is_tensor))

    def _survey(self) -> tuple[object, list[Any]]:
        tables = list(chain.from_iterable(map(module_tables, self._modules)))
        filled = list(filter(None, tables))
        values = [value for table in filled for value in table.values()]
        children = list(map(id, compress(values, self._is_module)))
        keys = [key for table in filled for key in table.keys()]  # noqa: SIM118 (TorchScript's are no dicts)
        return (list(map(len, tables)), keys, list(map(type, values)), children), values

    def _walk_module(self, module: nn.Module, prefix: str) -> None:
        if type(module).__name__ == "FullyShardedDataParallel":
            raise DevsafeError(f"{prefix[:-1] or 'The model'} is sharded by FSDP. {_GATHER}")
        self._modules.append(module)
        parameters, buffers, children = module_tables(module)
        unsaved = unsaved_buffers(module)
        for key, value in chain(parameters.items(), buffers.items()):
            self._is_tensor.append(value is not None and key not in unsaved)
            self._is_module.append(False)
            if self._is_tensor[-1]:
                self.names.append(prefix + key)
        self._is_tensor += [False] * len(children)
        self._is_module += [True] * len(children)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self.extras[prefix + _EXTRA] = Extra(module.get_extra_state, module.set_extra_state)
        replicated = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        for key, child in children.items():
            if child is not None:
                self._walk_module(child, prefix if replicated or key in _WRAPPED else f"{prefix}{key}.")

    def _walk_mapping(self, mapping: Any, prefix: str, found: dict[str, Tensor]) -> None:
        for key, value in mapping.items():
            name = _unwrapped(f"{prefix}{key}")
            if name in found:
                raise DevsafeError(f"Two entries are both called {name!r}. Rename one.")
            if name.endswith(_EXTRA):
                self.extras[name] = Extra(partial(getitem, mapping, key), partial(setitem, mapping, key))
            elif isinstance(value, Tensor):
                found[name] = value
            elif isinstance(value, Mapping):
                self._walk_mapping(value, name + ".", found)
            elif value is not None:
                raise TypeError(
                    f"{name} is a {type(value).__name__}. Make it a tensor, or end its key with {_EXTRA!r}."
                )

    def _check_complete(self, root: nn.Module, tensors: list[Tensor]) -> None:
        """Refuse a module that saves state which lives elsewhere, such as packed quantized weights."""
        names, held = set(self.names), set(map(id, tensors))
        addresses = {tensor.data_ptr() for tensor in tensors}
        for key, value in root.state_dict(keep_vars=True).items():
            if not isinstance(value, Tensor) or id(value) in held or key.endswith(_EXTRA):
                continue
            if _unwrapped(key) not in names and value.data_ptr() not in addresses:
                raise DevsafeError(
                    f"{key} is in state_dict() but is no parameter, buffer or extra state, so it would go "
                    "stale. Register it as a buffer, or pass a mapping of the tensors to sync."
                )


def _unwrapped(name: str) -> str:
    for wrapper in _WRAPPED:
        name = name.replace(wrapper + ".", "")
    return name


def check_supported(names: list[str], tensors: list[Tensor]) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if problem := _unsupported(tensor):
            raise DevsafeError(f"{name} {problem}")


def _unsupported(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "is not initialised. Run one forward pass first."
    if is_wrapper_tensor(tensor) or hasattr(tensor, "ds_id"):
        return f"is a sharded or wrapped tensor ({type(tensor).__name__}). {_GATHER}"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "is sparse, nested or quantized. Keep its dense parts as buffers, or make it extra state."
    if tensor.is_meta:
        return "is on the meta device and has no memory. Call to_empty(device=...) on the module first."
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        return "has had its memory freed, as sharding and offloading do. Bring it back first."
    return None


def identity(tensor: Tensor) -> object:
    """Equal for tied tensors, even where they are different Python objects."""
    layout = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr() or id(tensor), layout


class Fingerprint:
    """Tells when a name has changed, or a tensor has been given other memory or another view of it."""

    def __init__(self, state: State, tensors: list[Tensor]) -> None:
        self._names, self._extras = state.names, state.extras.keys()
        self._same_layout, self._addresses = layout_guard(tensors), list(map(Tensor.data_ptr, tensors))

    def matches(self, state: State, tensors: list[Tensor]) -> bool:
        return (
            state.names == self._names
            and state.extras.keys() == self._extras
            and self._same_layout(*tensors)
            and list(map(Tensor.data_ptr, tensors)) == self._addresses
        )
