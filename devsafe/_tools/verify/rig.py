"""The machine under test, and the few manoeuvres that checks share."""

import functools
import platform
import sys
import time
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from devsafe._core import _backend
from devsafe._core.placement import _hardware

_STALL_SECONDS = 0.1


@dataclass(frozen=True)
class Rig:
    backend: str  # "cuda", "rocm", "npu", "mps" and so on, or "cpu" where there is no GPU
    platform: str  # "linux", "wsl2", "windows" or "macos"
    count: int  # of visible GPUs

    @classmethod
    def find(cls) -> Self:
        backend = _hardware.backend()
        if backend != "cpu" and (cards := _backend.visible(_hardware.device_type(backend))):
            return cls(backend, _platform(), len(cards))
        return cls("cpu", _platform(), 0)

    @property
    def kind(self) -> str:
        return _hardware.device_type(self.backend)

    @property
    def api(self) -> Any:
        """torch.cuda, or its counterpart."""
        return torch.get_device_module(self.kind)

    @property
    def card(self) -> torch.device:
        return self.device(0)

    def device(self, index: int) -> torch.device:
        return _backend.indexed(torch.device(self.kind, index))

    def cuda_says(self, text: str) -> str:
        """`text` where the errors are CUDA's. Other vendors word theirs as they like."""
        return text if self.backend == "cuda" else ""

    def wait(self, index: int = 0) -> None:
        if self.count:
            _backend.wait_for_device(self.device(index))

    def stall(self, index: int = 0) -> None:
        """Keep that GPU's current stream busy for about 0.1 s, so that the host wins any race with it."""
        if not self.count:
            return
        card = self.device(index)
        with _backend.selected(card):
            if hasattr(self.api, "_sleep"):
                self.api._sleep(200_000_000)
                return
            matrix, product, repeats = _slow_work(card)
            for _ in range(repeats):
                torch.mm(matrix, matrix, out=product)

    def reachable(self, host: Tensor) -> Tensor:
        """`host`'s values in memory that a GPU reaches by itself. On MPS that is any memory."""
        if _backend.has_streams(self.card):
            return host.pin_memory()
        return host

    def download(self, index: int = 0) -> Tensor:
        """Start a copy of ones over a host buffer of zeros, behind slow work, and give that buffer."""
        source, target = torch.ones(256, device=self.device(index)), self.reachable(torch.zeros(256))
        self.stall(index)
        return target.copy_(source, non_blocking=True)


def _platform() -> str:
    if sys.platform != "linux":
        return {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
    if "microsoft" in platform.release().lower():
        return "wsl2"
    return "linux"


@functools.cache
def _slow_work(card: torch.device) -> tuple[Tensor, Tensor, int]:
    """A matrix, room for its square, and how many such products make a stall."""
    for size in (256, 512, 1024, 2048, 4096):
        matrix, product = torch.ones(size, size, device=card), torch.empty(size, size, device=card)
        torch.mm(matrix, matrix, out=product)  # The first one loads the kernel.
        _backend.wait_for_device(card)
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=product)
        queueing = time.perf_counter() - started
        _backend.wait_for_device(card)
        seconds = time.perf_counter() - started
        if seconds > 0.002:
            break
    # Where a kernel is over when its call returns, more of them would not let the host run ahead.
    if queueing > 0.9 * seconds:
        return matrix, product, 1
    return matrix, product, int(_STALL_SECONDS / seconds) + 1
