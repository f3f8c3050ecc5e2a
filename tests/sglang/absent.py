"""Importing this makes empty stand-ins for the compiled packages that SGLang imports."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

from transformers.utils import is_torchvision_available

PACKAGES = {"torchvision", "sgl_kernel", "flashinfer", "deep_gemm"}
NEEDS_TORCHVISION = "sglang.srt.multimodal.exact_gpu_image_preprocess"


def _anything(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock(name=name)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in PACKAGES or name == NEEDS_TORCHVISION:
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _anything


is_torchvision_available()  # Transformers remembers the true answer.
sys.meta_path.insert(0, _Finder())
