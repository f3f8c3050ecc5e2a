"""Reads an nn.Module as `state_dict()` would, many times faster, and refuses what it could not deliver."""

from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from devsafe._core import _torch_private
from devsafe._core._errors import DevsafeError, warn
from devsafe._core.tensors._bytes import same_bits
from devsafe._core.tensors._shards import is_sharded
from devsafe._weights._state import EXTRA_KEY, GATHER, ORDINARY, WRAPPED, Contents, Extra, unwrapped


class _Outline(NamedTuple):
    """What a tree's tables of parameters, buffers and children look like. It changes when the names do."""

    sizes: list[int]
    keys: list[str]
    others: list[int]  # the ids of the entries that are no tensors
    unsaved: list[frozenset[str]]
    types: set[type]  # of the saved tensors


class ModuleState:
    """Naming a tensor costs more than copying a small one, so the names are kept until the tree changes."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._survey()

    def _survey(self) -> None:
        self._outline = _Outline([], [], [], [], set())
        self._names: list[str] = []
        self._extras: dict[str, Extra] = {}
        self._modules: list[nn.Module] = []
        # For each entry of each module's tables: whether it is a saved tensor, and whether it is no tensor.
        self._is_saved: list[bool] = []
        self._is_other: list[bool] = []
        self._with_buffers: list[nn.Module] = []
        self._walk(self._root, "")
        self._attributes = list(map(vars, self._modules))
        self._is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in self._modules)
        self._hooks_seen = -1
        self.is_customised = False  # whether state_dict() runs code other than nn.Module's
        self._outline = self._look()[0]

    def _walk(self, module: nn.Module, prefix: str) -> None:
        if type(module).__name__ == "FullyShardedDataParallel":
            raise DevsafeError(f"{prefix[:-1] or 'The model'} is sharded by FSDP1. {GATHER}")
        self._modules.append(module)
        parameters, buffers, children = _torch_private.module_tables(module)
        if len(buffers):
            self._with_buffers.append(module)
        unsaved = _torch_private.unsaved_buffers(module)
        for key, value in chain(parameters.items(), buffers.items()):
            self._is_saved.append(value is not None and key not in unsaved)
            self._is_other.append(value is None)
            if self._is_saved[-1]:
                self._names.append(prefix + key)
        self._is_saved += [False] * len(children)
        self._is_other += [True] * len(children)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self._extras[prefix + EXTRA_KEY] = Extra(module.get_extra_state, module.set_extra_state)
        replicated = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        for key, child in children.items():
            if child is None:
                continue
            if replicated or key in WRAPPED:
                self._walk(child, prefix)
            else:
                self._walk(child, f"{prefix}{key}.")

    def _look(self) -> tuple[_Outline, list[Tensor]]:
        """The outline of the tree as it is now, and its saved tensors."""
        tables = list(chain.from_iterable(map(_torch_private.tables_in_vars, self._attributes)))
        sizes = list(map(len, tables))
        filled = list(compress(tables, sizes))
        if self._is_scripted:  # TorchScript's tables are no dicts.
            filled = [dict(table.items()) for table in filled]
        keys = list(chain.from_iterable(filled))
        values = [value for table in filled for value in table.values()]
        tensors = list(compress(values, self._is_saved))
        others = list(map(id, compress(values, self._is_other)))
        unsaved = list(map(frozenset, map(_torch_private.unsaved_buffers, self._with_buffers)))
        return _Outline(sizes, keys, others, unsaved, set(map(type, tensors))), tensors

    def _tensors(self) -> list[Tensor]:
        outline, tensors = self._look()
        if outline != self._outline:
            self._survey()
            tensors = self._look()[1]
        return tensors

    def read(self) -> Contents:
        tensors = self._tensors()
        # torch numbers all hooks, so the modules need no search for them unless one has been added somewhere.
        if self._hooks_seen != (hooks := RemovableHandle.next_id):
            self.is_customised = any(map(_torch_private.shapes_its_state_dict, self._modules))
            self._hooks_seen = hooks
        if self.is_customised:
            # Hooks may change the tree. FSDP2's puts back the shards that a forward pass has left gathered.
            saved = self._root.state_dict(keep_vars=True)
            tensors = self._tensors()
            _check_complete(saved, dict(zip(self._names, tensors, strict=True)), self._extras)
        if self._outline.types <= ORDINARY:
            return Contents(self._names, tensors, self._extras, {})
        return Contents.of(self._names, tensors, self._extras)

    def warn_of_load_hooks(self) -> None:
        hooks = chain.from_iterable(map(_torch_private.hooks_after_loading, self._modules))
        # torch's own hooks, such as FSDP's, only repair what load_state_dict itself disturbs.
        if any(not getattr(hook, "__module__", "").startswith("torch.") for hook in hooks):
            warn(
                "The target has a load_state_dict post-hook, which pull() does not run, so whatever the hook "
                "derives from the weights goes stale. Refresh that after each pull, or subscribe with "
                "`lambda weights: model.load_state_dict(dict(weights))` as the target."
            )


def _check_complete(saved: dict[str, Any], held: dict[str, Tensor], extras: dict[str, Extra]) -> None:
    """Refuse a module that saves state which lives elsewhere, such as packed quantized weights."""
    known = set(map(id, held.values()))
    strangers = {key: value for key, value in saved.items() if value is not None and id(value) not in known}
    if not strangers:
        return
    addresses = {_address(tensor) for tensor in held.values()} - {0}
    # Wrappers rename keys, so extra state is matched by its count.
    extras_travel = sum(key.endswith(EXTRA_KEY) for key in saved) <= len(extras)
    for key, value in strangers.items():
        name = unwrapped(key)
        if key.endswith(EXTRA_KEY) and extras_travel:
            continue
        if isinstance(value, Tensor) and (_address(value) in addresses or _is_copy(value, held.get(name))):
            continue
        raise DevsafeError(
            f"{key} is in state_dict() but is no parameter, buffer or extra state, so it would go stale. "
            "Register it as a buffer, return it from get_extra_state, or pass a mapping of the tensors to sync."
        )


def _address(tensor: Tensor) -> int:
    if is_sharded(tensor):
        tensor = _torch_private.local_tensor(tensor)
    if tensor.layout is not torch.strided or nn.parameter.is_lazy(tensor):
        return 0
    return tensor.data_ptr()


def _is_copy(saved: Tensor, held: Tensor | None) -> bool:
    """Whether a hook has only cloned, moved or cast a tensor that travels anyway."""
    if held is None or saved.shape != held.shape:
        return False
    return is_sharded(held) or same_bits(saved, held.detach().to(saved.dtype))
