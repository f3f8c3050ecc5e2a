"""Carries the simulator and the sanitizer into child processes, with no change to their code.

A folder with a `sitecustomize` goes on PYTHONPATH. Each Python that starts with that environment runs the
registered entry points as soon as it has imported torch, so a child that never imports torch pays nothing.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_ENTRIES = "DEVSAFE_ON_TORCH_IMPORT"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def register(env: MutableMapping[str, str], entry: str, *, first: bool = False) -> None:
    """Make processes started with `env` call `entry` ("module:function") once they have imported torch."""
    others = [other for other in env.get(_ENTRIES, "").split() if other != entry]
    env[_ENTRIES] = " ".join([entry, *others] if first else [*others, entry])
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE]
    env["PYTHONPATH"] = os.pathsep.join([_SITE, *paths])


@contextlib.contextmanager
def registered(env: MutableMapping[str, str], entry: str) -> Iterator[None]:
    """`register` for the length of a block. Afterwards `env` is as it was, but for the block's own changes."""
    before = _variables(env)
    was_registered = entry in env.get(_ENTRIES, "").split()
    register(env, entry)
    during = _variables(env)
    try:
        yield
    finally:
        if _variables(env) == during:
            for name, value in before.items():
                assign(env, name, value)
        elif not was_registered:
            _unregister(env, entry)


def reaches(env: Mapping[str, str], entry: str) -> bool:
    """Whether a Python that starts with `env` will call `entry`."""
    return entry in env.get(_ENTRIES, "").split() and _SITE in env.get("PYTHONPATH", "").split(os.pathsep)


def assign(env: MutableMapping[str, str], name: str, value: str | None) -> None:
    """Set a variable, or remove it if `value` is None."""
    if value is None:
        env.pop(name, None)
    else:
        env[name] = value


def _variables(env: MutableMapping[str, str]) -> dict[str, str | None]:
    return {name: env.get(name) for name in (_ENTRIES, "PYTHONPATH")}


def _unregister(env: MutableMapping[str, str], entry: str) -> None:
    others = [other for other in env.get(_ENTRIES, "").split() if other != entry]
    assign(env, _ENTRIES, " ".join(others) or None)
    if not others:
        paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path != _SITE]
        assign(env, "PYTHONPATH", os.pathsep.join(paths) or None)


def run_entries() -> None:
    for entry in os.environ.get(_ENTRIES, "").split():
        module, function = entry.split(":")
        getattr(importlib.import_module(module), function)()


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` right after module `name` is imported, or now if it has been."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        # The watcher stays until the module really runs: libraries call find_spec just to look.
        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self.action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def when_sought(names: Sequence[str], action: Callable[[], None]) -> None:
    """Call `action` once, before the first search for a module with one of these names, in any package."""
    sys.meta_path.insert(0, _Lookout(names, action))


class _Lookout:
    def __init__(self, names: Sequence[str], action: Callable[[], None]) -> None:
        self.names, self.action = names, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in self.names:
            return None
        self.names = ()
        self.action()
        return importlib.util.find_spec(name)  # The action may have added a finder.
