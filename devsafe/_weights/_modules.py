"""Reads an nn.Module by its `state_dict()`. For a plain one, that call is repeated only when the tree changes."""

from array import array
from collections import OrderedDict
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from devsafe._core import _torch_private
from devsafe._core._errors import DevsafeError, some
from devsafe._weights._state import EXTRA_KEY, GATHER, Contents, Extra, unwrapped

_WRAPPERS_WITH_HOOKS = ("torch.distributed.fsdp.", "torch.distributed.algorithms._checkpoint.")


class ModuleState:
    """Naming a tensor costs more than copying a small one, so the names are kept until the tree changes."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        for name, parameter in root.named_parameters():
            if parameter.is_meta:
                unsaved = dict(root.named_buffers()).keys() - root.state_dict().keys()
                raise DevsafeError(
                    f"{name} is on the meta device and has no memory. Call to_empty(device=...) on the module. "
                    f"That also empties its non-persistent buffers, which no sync fills: {some(sorted(unsaved))}. "
                    "Compute those again."
                )
        self._survey()

    def _survey(self) -> None:
        self._outline: object = None
        self.is_customised = False  # a hook or an override takes part in saving or loading
        self.has_extra_state_above_children = False
        self._has_hooks = False  # of any kind, so that state_dict() must run at each read
        self._modules: list[nn.Module] = []
        self._unsaved_sets: list[set[str]] = []
        self._extras: dict[str, Extra] = {}
        self._adapters: dict[str, Any] = {}  # PEFT's layers, by their prefix
        self._replicas: list[str] = []  # the prefixes at which DDP or DataParallel adds "module."
        for path, module in self._root.named_modules(remove_duplicate=False):
            self._note(module, self._name_of(f"{path}.".removeprefix(".")))
        self._attributes = list(map(vars, self._modules))
        outline, members = self._look()
        if not (self.is_customised or self._has_hooks):
            # Only positions are kept. A tensor would stay on its GPU after the model had replaced it.
            contents = self._read_state_dict()
            positions = {id(member): at for at, member in enumerate(members)}
            self._positions = [positions[id(contents.whole(at))] for at in range(len(contents.names))]
            self._known = replace(contents, tensors=[], sharded={})
        self._outline = outline

    def _note(self, module: nn.Module, prefix: str) -> None:
        if type(module).__name__ == "FullyShardedDataParallel":
            raise DevsafeError(f"{prefix[:-1] or 'The model'} is sharded by FSDP1. {GATHER}")
        if isinstance(module, torch.jit.ScriptModule):  # Its tables are in C++.
            self.is_customised = True
            return
        self._modules.append(module)
        if _torch_private.module_tables(module)[1]:
            self._unsaved_sets.append(_torch_private.unsaved_buffers(module))
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            self._replicas.append(prefix)
        for hook in _torch_private.state_hooks(module):
            self._has_hooks = True
            # Those of FSDP2 only reshard, and those of activation checkpointing only hide its wrapper.
            if not str(getattr(hook, "__module__", "")).startswith(_WRAPPERS_WITH_HOOKS):
                self.is_customised = True
        gets = type(module).get_extra_state is not nn.Module.get_extra_state
        sets = type(module).set_extra_state is not nn.Module.set_extra_state
        if gets != sets or _torch_private.overrides_state_methods(module):
            self.is_customised = True
        if gets:
            self._extras[prefix + EXTRA_KEY] = Extra(module.get_extra_state, module.set_extra_state)
            self.has_extra_state_above_children |= any(True for _ in module.children())
        if hasattr(type(module), "merged_adapters"):
            self._adapters[prefix] = module

    def _look(self) -> tuple[object, list[Any]]:
        """A value that changes when the tree does, or the way in which it is saved. And every module's members."""
        tables = list(filter(None, chain.from_iterable(map(_torch_private.tables_in_vars, self._attributes))))
        members = [member for table in tables for member in table.values()]
        outline = (
            RemovableHandle.next_id,  # torch numbers all hooks.
            list(map(len, self._attributes)),  # An override on an instance adds an attribute.
            list(chain.from_iterable(tables)),
            array("Q", map(id, members)),
            list(chain.from_iterable(self._unsaved_sets)),
        )
        return outline, members

    def read(self) -> Contents:
        outline, members = self._look()
        if outline != self._outline:
            self._survey()
            members = self._look()[1]
        for prefix, layer in self._adapters.items():
            if layer.merged_adapters:
                raise DevsafeError(
                    f"{prefix[:-1]} has an adapter merged into its base weights, and a state dict does not "
                    "record that. Call unmerge_adapter() before the sync, and merge again after it."
                )
        if self.is_customised or self._has_hooks:
            return self._read_state_dict()
        known, tensors = self._known, [members[at] for at in self._positions]
        contents = Contents(known.names, tensors, known.extras, known.all_names, known.metadata)
        contents.find_shards()
        return contents

    def _read_state_dict(self) -> Contents:
        # A module that is not customised is written in place, which takes its own tensors.
        state = self._root.state_dict() if self.is_customised else self._root.state_dict(keep_vars=True)
        self._keys = {self._name_of(key): key for key in state}
        metadata = _torch_private.metadata_of(state)
        self._paths = {path: self._name_of(f"{path}.")[:-1] for path in metadata}
        entries: dict[str, Tensor | Extra] = {}
        for name, key in self._keys.items():
            if not self.is_customised:
                entries[name] = self._extras.get(name, state[key])
            elif isinstance(state[key], Tensor) and not key.endswith(EXTRA_KEY):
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
        state = OrderedDict((key, values[name]) for name, key in self._keys.items() if name in values)
        known = {path: metadata[name] for path, name in self._paths.items() if name in metadata}
        _torch_private.set_metadata(state, known)
        # Some overrides take the state dict alone.
        if strict:
            self._root.load_state_dict(state)
        else:
            self._root.load_state_dict(state, strict=False)
