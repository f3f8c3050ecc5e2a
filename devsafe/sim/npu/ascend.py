"""A stand-in for Ascend's `torch_npu` package. Frameworks look for it before they will use `torch.npu`."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from devsafe.sim.patching import assign, nothing, notice, refusal

_USE_TORCH = "Use the plain PyTorch operator"
_PLAIN_FORMAT = 2  # ACL_FORMAT_ND. No simulated tensor is in one of Ascend's tiled formats.


def install() -> None:
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "torch_npu":
            return None
        return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == "torch_npu":
            _fill(module)
        elif (same := sys.modules.get(name.replace("torch_npu", "torch", 1))) and name.split(".")[1] in (
            "npu",
            "_C",
        ):
            sys.modules[name] = same
        else:
            raise ImportError(
                f"{name} cannot be simulated by devsafe, whose torch_npu has only torch_npu.npu. "
                "Use plain PyTorch with the device 'npu', or run this on real hardware.",
                name=name,
            )


def _fill(module: ModuleType) -> None:
    if real := PathFinder.find_spec("torch_npu"):
        notice(f"torch_npu is the simulator's stand-in, and not the package at {real.origin}")
    # torch calls _autoload as it is imported, if the real package is installed.
    assign(module, __file__=__file__, __getattr__=_attribute, _autoload=nothing)
    assign(module, get_npu_format=lambda tensor: _PLAIN_FORMAT)
    importlib.import_module("torch")


def _attribute(name: str) -> Any:
    torch = sys.modules["torch"]
    if name in ("npu", "_C"):
        return getattr(torch, name)
    if name == "__version__":
        return str(torch.__version__).partition("+")[0]
    if name.startswith("npu_"):  # Frameworks import these whether or not they will call them.
        return refusal(f"torch_npu.{name}, which is one of Ascend's own kernels,", _USE_TORCH)
    raise AttributeError(f"torch_npu.{name} cannot be simulated by devsafe. {_USE_TORCH}.")
