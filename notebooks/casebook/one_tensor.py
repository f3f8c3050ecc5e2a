"""The IPC failure with nothing around it: one tensor, one neighbour and one spawned worker."""

import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

import devsafe


def as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def staged(tensor: Tensor) -> devsafe.Parcel[Tensor]:
    return devsafe.share(tensor)


def _read(message: Tensor | devsafe.Parcel[Tensor]) -> dict[str, Any]:
    transport = getattr(message, "transport", "torch's reducer")
    tensor = message.open() if isinstance(message, devsafe.Parcel) else message
    return {"travelled by": transport, "worker's device": str(tensor.device), "worker": tensor.tolist()}


def send(device: str, wraps: list[Callable[[Tensor], Any]]) -> tuple[list[dict[str, Any]], list[Warning]]:
    """Send a fresh tensor in each of these ways. Gives what both sides hold afterwards, and the warnings."""
    rows = []
    context = torch.multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as worker, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for wrap in wraps:
            tensor = torch.tensor([1.0, 2.0, 3.0], device=device)
            neighbour = torch.tensor([4.0, 5.0], device=device)
            try:
                row = worker.submit(_read, wrap(tensor)).result()
            except RuntimeError as error:
                row = {"error": str(error)}
            rows.append({**row, "sender": tensor.tolist(), "sender's neighbour": neighbour.tolist()})
    return rows, [warning.message for warning in caught if isinstance(warning.message, Warning)]
