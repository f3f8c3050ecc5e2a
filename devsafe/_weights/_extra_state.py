"""What travels beside the tensors, as bytes. It is read with torch's restricted loader, which builds only data."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from devsafe._core._errors import DevsafeError

_REFUSED = (pickle.PickleError, AttributeError, TypeError, RuntimeError)
_REMEDY = (
    "Use tensors, numbers, strings, lists, tuples and dicts, or allow the class in every process with "
    "torch.serialization.add_safe_globals."
)


def dump(values: dict[str, Any], metadata: dict[str, Any]) -> bytes:
    if not values and not metadata:
        return b""
    try:
        return _loadable((values, metadata))
    except _REFUSED:
        for name, value in (*values.items(), ("The state dict's metadata", metadata)):
            try:
                _loadable(value)
            except _REFUSED as error:
                raise DevsafeError(f"{name} holds something that cannot travel safely. {_REMEDY}") from error
        raise


def _loadable(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    # Fail in the trainer, once, and not in every worker.
    torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    return file.getvalue()


def load(data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values and the metadata."""
    if not data:
        return {}, {}
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DevsafeError(f"The extra state holds a class that is not allowed here. {_REMEDY}") from error


def placed_like(value: Any, old: Any) -> Any:
    """`value`, with each tensor on the device of the one that it replaces."""
    if isinstance(value, Tensor) and isinstance(old, Tensor):
        return value.to(old.device)
    if isinstance(value, dict) and isinstance(old, Mapping):
        value.update({key: placed_like(item, old.get(key)) for key, item in value.items()})
    if type(value) in (list, tuple) and isinstance(old, list | tuple) and old:
        return type(value)(placed_like(item, old[min(at, len(old) - 1)]) for at, item in enumerate(value))
    return value
