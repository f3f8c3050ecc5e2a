"""Finds out whether device handles work here, by a real transfer between two throwaway processes.

Nothing less is proof. Where IPC is broken, the export can succeed and the import be refused, or both can
succeed and give zeros, and the attempt can damage the exporter's other tensors.
"""

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from devsafe._core import _torch_private
from devsafe._core._backend import DeviceLike, existing
from devsafe._ipc import TRIAL_VARIABLE
from devsafe._ipc._cards import SendersCard

_TIMEOUT_SECONDS = 180
# The answer gets a descriptor of its own, because imports may print.
_PROGRAM = """
import os, pickle, sys
answer = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
step, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(step(*arguments), answer)
answer.close()
"""


class IpcVerdict(NamedTuple):
    works: bool
    reason: str
    conclusive: bool = True  # False if the trial could not be carried out


def probe_ipc(device: DeviceLike, allocator: str = "") -> IpcVerdict:
    """Whether another process can open handles to `device`, and why. A process tries each case once.

    `allocator` holds the allocator's settings to try. By default they are this process's.
    """
    card = SendersCard.of(existing(device))
    if not _torch_private.has_handles(card.device.type):
        return IpcVerdict(False, f"torch has no device handles for {card.device.type}")
    if card.uuid is None:
        return IpcVerdict(False, f"{card.device} reports no UUID, so a receiver could not find it")
    return _probe(card, allocator or _torch_private.allocator_settings())


@functools.cache
def _probe(card: SendersCard, allocator: str) -> IpcVerdict:
    env = {**os.environ, TRIAL_VARIABLE: "1"}
    if allocator:
        env.update(PYTORCH_ALLOC_CONF=allocator, PYTORCH_CUDA_ALLOC_CONF=allocator)
    verdict = _run_in_child(env, _export, card)
    if allocator and not verdict.works:
        return verdict._replace(reason=f"{verdict.reason} (with {allocator})")
    return verdict


def _run_in_child(env: dict[str, str] | None, step: Callable[..., IpcVerdict], *arguments: Any) -> IpcVerdict:
    request = pickle.dumps(sys.path) + pickle.dumps((step, arguments))
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        child = subprocess.run(command, input=request, env=env, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return IpcVerdict(False, f"the probe could not run: {error}", conclusive=False)
    if not child.stdout:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return IpcVerdict(False, f"the probe ended with status {child.returncode}: {last_line}", False)
    return pickle.loads(child.stdout)


def _pattern() -> torch.Tensor:
    return (torch.arange(4096) % 255 + 1).to(torch.uint8)


def _export(card: SendersCard) -> IpcVerdict:
    # The neighbours share an allocator segment with the tensor in the middle.
    tensors = [_pattern().to(card.locate()) for _ in range(3)]
    try:
        handle = _torch_private.export_handle(tensors[1])
    except RuntimeError as error:
        return IpcVerdict(False, f"exporting a handle failed: {first_line(error)}")
    verdict = _run_in_child(None, _import, handle, tensors[1].device)
    if not all(torch.equal(tensor.cpu(), _pattern()) for tensor in tensors):
        return IpcVerdict(False, "exporting a handle damaged the exporter's tensors")
    return verdict


def _import(handle: Any, device: torch.device) -> IpcVerdict:
    expected = _pattern().to(device)  # A GPU that is too full for this says nothing about IPC.
    try:
        arrived = torch.equal(_torch_private.open_handle(handle, device), expected)
    except RuntimeError as error:
        return IpcVerdict(False, f"opening a handle in another process failed: {first_line(error)}")
    if not arrived:
        return IpcVerdict(False, "a tensor that was sent by handle arrived with wrong values")
    return IpcVerdict(True, "a tensor crossed between two processes intact")


def first_line(error: Exception) -> str:
    """The rest of a CUDA error is advice on debugging kernels."""
    return str(error).strip().partition("\n")[0]
