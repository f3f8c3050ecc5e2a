"""Names the stray tensor when torch refuses an operator for its devices."""

import re

import torch

from devsafe.sanitizer.hooks._tracker import HOST, Tracker
from devsafe.sanitizer.report import _wording
from devsafe.sanitizer.report._sites import here

# Operators differ in which mixes they allow, so the verdict is left to torch.
_ABOUT_DEVICES = re.compile(
    r"same device|devices|device type|Input type|\bon (the )?(cpu|cuda|mps|npu|xpu)", re.I
)


def explain(tracker: Tracker, operator: str, tensors: list[torch.Tensor], error: Exception) -> bool:
    """Whether that is the reason for the error, which has then been reported."""
    # torch accepts a scalar on the host nearly everywhere, so it is the last suspect.
    suspects = [tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu]
    suspects = suspects if len({tensor.device for tensor in suspects}) > 1 else tensors
    devices = [tensor.device for tensor in suspects]
    cards = [device for device in devices if tracker.card(device) not in (HOST, None)]
    if len(set(devices)) < 2 or not cards or not _ABOUT_DEVICES.search(str(error)):
        return False
    if len(set(cards)) > 1:
        memories = {
            str(tensor.device): tracker.memory(tensor) for tensor in suspects if tensor.device in cards
        }
        arrivals = {device: memory.origin if memory else None for device, memory in memories.items()}
        tracker.report(_wording.mixed_gpus(operator, here(), arrivals))
        return True
    target = cards[0]
    # Indices may be on the host, so a tensor of floats is the likelier culprit.
    stray = max((tensor for tensor in suspects if tensor.device != target), key=torch.is_floating_point)
    memory = tracker.memory(stray)
    created, origin = (memory.created, memory.origin) if memory else (None, None)
    what = f"a {stray.device} tensor ({str(stray.dtype).removeprefix('torch.')} {tuple(stray.shape)})"
    tracker.report(_wording.mixed_devices(operator, what, str(target), here(), created, origin))
    return True
