"""Reads an nn.Module as `state_dict()` does: a plain one from its tables, many times faster, and any other by
that very call."""

from array import array
from collections import OrderedDict
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from devsafe._core import _torch_private
from devsafe._core._errors import DevsafeError, some
from devsafe._weights._state import EXTRA_KEY, GATHER, WRAPPED, Contents, Extra, unwrapped

_WRAPPERS_WITH_HOOKS = ("torch.distributed.fsdp.", "torch.distributed.algorithms._checkpoint.")


class ModuleState:
    """Naming a tensor costs more than copying a small one, so the names are kept until the tree changes."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._survey()
        on_meta = [name for name, tensor in zip(self._names, self._tensors(), strict=True) if tensor.is_meta]
        if on_meta:
            raise DevsafeError(
                f"{on_meta[0]} is on the meta device and has no memory. Call to_empty(device=...) on the module. "
                f"That also empties its non-persistent buffers, which no sync fills: {some(self._unsaved)}. "
                "Compute those again."
            )

    def _survey(self) -> None:
        self._outline: object = None
        self.is_customised = False  # a hook or an override takes part in saving or loading
        self.has_extra_state_above_children = False
        self._has_wrapper_hooks = False
        self._names: list[str] = []
        self._all_names: list[str] = []
        self._unsaved: list[str] = []
        self._unsaved_sets: list[set[str]] = []
        self._extras: dict[str, Extra] = {}
        self._metadata: dict[str, Any] = {}
        self._modules: list[nn.Module] = []
        self._adapters: dict[str, Any] = {}  # PEFT's layers, by their prefix
        self._replicas: list[str] = []  # the prefixes at which DDP or DataParallel adds "module."
        self._is_saved: list[bool] = []  # for each entry of each module's tables
        self._walk(self._root, "")
        self._attributes = list(map(vars, self._modules))
        self._outline = self._look()[0]

    def _walk(self, module: nn.Module, prefix: str) -> None:
        if type(module).__name__ == "FullyShardedDataParallel":
            raise DevsafeError(f"{prefix[:-1] or 'The model'} is sharded by FSDP1. {GATHER}")
        if isinstance(module, torch.jit.ScriptModule):  # Its tables are in C++.
            self.is_customised = True
            return
        self._modules.append(module)
        self._metadata[prefix[:-1]] = {"version": _torch_private.module_version(module)}
        parameters, buffers, children = _torch_private.module_tables(module)
        unsaved = _torch_private.unsaved_buffers(module)
        if buffers:
            self._unsaved_sets.append(unsaved)
        self._unsaved += [prefix + key for key in unsaved]
        for key, value in chain(parameters.items(), buffers.items()):
            self._is_saved.append(value is not None and key not in unsaved)
            if self._is_saved[-1]:
                self._names.append(prefix + key)
                self._all_names.append(prefix + key)
        self._is_saved += [False] * len(children)
        self._note_customs(module, prefix)
        is_replica = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if is_replica:
            self._replicas.append(prefix)
        for key, child in children.items():
            if child is None:
                continue
            if is_replica or key in WRAPPED:
                self._walk(child, prefix)
            else:
                self._walk(child, f"{prefix}{key}.")

    def _note_customs(self, module: nn.Module, prefix: str) -> None:
        for hook in _torch_private.state_hooks(module):
            # Those of FSDP2 only reshard, and those of activation checkpointing only hide its wrapper.
            if str(getattr(hook, "__module__", "")).startswith(_WRAPPERS_WITH_HOOKS):
                self._has_wrapper_hooks = True
            else:
                self.is_customised = True
        gets = type(module).get_extra_state is not nn.Module.get_extra_state
        sets = type(module).set_extra_state is not nn.Module.set_extra_state
        if gets != sets or _torch_private.overrides_state_methods(module):
            self.is_customised = True
        if gets:
            self._extras[prefix + EXTRA_KEY] = Extra(module.get_extra_state, module.set_extra_state)
            self._all_names.append(prefix + EXTRA_KEY)
            self.has_extra_state_above_children |= any(True for _ in module.children())
        if hasattr(type(module), "merged_adapters"):
            self._adapters[prefix] = module

    def _look(self) -> tuple[object, list[Tensor]]:
        """A value that changes when the tree does, or the way in which it is saved. And its saved tensors."""
        tables = list(filter(None, chain.from_iterable(map(_torch_private.tables_in_vars, self._attributes))))
        values = [value for table in tables for value in table.values()]
        outline = (
            RemovableHandle.next_id,  # torch numbers all hooks.
            list(map(len, self._attributes)),  # An override on an instance adds an attribute.
            list(chain.from_iterable(tables)),
            array("Q", map(id, values)),
            list(chain.from_iterable(self._unsaved_sets)),
        )
        return outline, list(compress(values, self._is_saved))

    def _tensors(self) -> list[Tensor]:
        outline, tensors = self._look()
        if outline != self._outline:
            self._survey()
            tensors = self._look()[1]
        return tensors

    def read(self) -> Contents:
        tensors = self._tensors()
        for prefix, layer in self._adapters.items():
            if layer.merged_adapters:
                raise DevsafeError(
                    f"{prefix[:-1]} has an adapter merged into its base weights, and a state dict does not "
                    "record that. Call unmerge_adapter() before the sync, and merge again after it."
                )
        if self.is_customised:
            return self._read_state_dict()
        if self._has_wrapper_hooks:
            # FSDP2 puts back the shards that a forward pass has gathered.
            self._root.state_dict(keep_vars=True)
            tensors = self._tensors()
        contents = Contents(self._names, tensors, self._extras, self._all_names, self._metadata)
        contents.find_shards()
        return contents

    def _read_state_dict(self) -> Contents:
        state = self._root.state_dict()
        self._keys = {self._name_of(key): key for key in state}
        metadata = _torch_private.metadata_of(state)
        self._paths = {path: self._name_of(f"{path}.")[:-1] for path in metadata}
        entries: dict[str, Tensor | Extra] = {}
        for name, key in self._keys.items():
            if isinstance(state[key], Tensor) and not key.endswith(EXTRA_KEY):
                entries[name] = state[key]
            else:
                entries[name] = Extra.at(state, key)
        return Contents.of(entries, {name: metadata[path] for path, name in self._paths.items()})

    def _name_of(self, key: str) -> str:
        """A key of the state dict, without what wrappers have added."""
        name = unwrapped(key)
        for prefix in self._replicas:
            if name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        return name

    def load(self, values: dict[str, Any], metadata: dict[str, Any], *, strict: bool) -> None:
        """`load_state_dict`, given values and metadata under the names that `read` uses."""
        if not self.is_customised:
            self._read_state_dict()
        state = OrderedDict((key, values[name]) for name, key in self._keys.items() if name in values)
        known = {path: metadata[name] for path, name in self._paths.items() if name in metadata}
        _torch_private.set_metadata(state, known)
        # Some overrides take the state dict alone.
        if strict:
            self._root.load_state_dict(state)
        else:
            self._root.load_state_dict(state, strict=False)
