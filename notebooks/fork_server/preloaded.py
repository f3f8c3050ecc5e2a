"""Imports torch ahead of time, and keeps it out of sight until the program imports it.

The simulator and the sanitizer join a process at its `import torch`, so that moment has to exist in a fork too.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import sys
import weakref
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# Every optimizer imports torch._dynamo, which takes as long again as torch.
MODULES = (
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
)

_MADV_COLLAPSE = 25
_packages: set[str] = set()  # every top-level name that is imported already


def load() -> None:
    atexit.register(_spare_modules)  # first, so that it runs last
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    with contextlib.suppress(ImportError):  # Test scripts use it. Its private package is the slow part.
        importlib.import_module("pytest")
        del sys.modules["pytest"]
    _skip_torchs_teardown()
    # No collection looks at these objects again, which also keeps their pages shared between the forks.
    gc.freeze()
    gc.enable()
    _use_huge_pages()
    _packages.update(name.partition(".")[0] for name in sys.modules)
    _packages.difference_update(["__main__", "sitecustomize", __package__])


def _use_huge_pages() -> None:
    """Most of a fork's cost is its page tables, which this makes smaller. Linux before 6.1 refuses, harmlessly."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            madvise(start, end - start, _MADV_COLLAPSE)


def _skip_torchs_teardown() -> None:
    """Taking torch apart at exit costs more than most programs do. Whatever a program registers still runs."""
    # These two only log, and they import torch to do it.
    atexit.unregister(sys.modules["torch._dynamo.utils"].dump_compile_times)
    atexit.unregister(sys.modules["torch._dynamo.eval_frame"]._log_traced_frames)
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False
    # C's exit handlers run newest first, after Python has shut down. This one stops short of torch's.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


def _spare_modules() -> None:
    """Python empties every module that it finds in sys.modules at exit, which copies most of a fork's pages."""
    gc.collect()  # The program's finalizers may still want to import.
    others = _packages - sys.stdlib_module_names
    spared = [sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in others]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(spared))
    if "triton" in sys.modules:  # It would list each of its spared objects as a leak.
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def is_replaced_in(folders: list[str]) -> bool:
    """Whether a new process would take from one of `folders` something that is imported already."""
    for folder in filter(os.path.isdir, folders):
        if any(name.removesuffix(".py") in _packages for name in os.listdir(folder)):
            return True
    return False


def reseed() -> None:
    """Python's own `random` does this by itself after a fork."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def hide_torch() -> None:
    names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
    sys.meta_path.insert(0, _HiddenTorch({name: sys.modules.pop(name) for name in names}))


class _HiddenTorch:
    """A finder and loader that puts all of torch's modules back when `torch` is imported."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        torch = self.modules["torch"]
        spec = ModuleSpec(name, self, origin=torch.__file__)
        spec.submodule_search_locations = list(torch.__path__)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self.modules)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
