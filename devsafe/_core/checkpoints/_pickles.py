"""Reads what torch.save wrote, running no more of it than `weights_only=True` allows."""

import io
from collections import defaultdict
from typing import Any, BinaryIO

import torch

from devsafe._core._backend import HOST
from devsafe._core._errors import CheckpointError, DevsafeError
from devsafe._core.batches._rebuild import mark_leaving, rebuild
from devsafe._core.batches._walk import Walk
from devsafe._core.checkpoints._files import File, select
from devsafe._core.checkpoints._request import Request


class Pickled:
    def __init__(self, file: File, keys: list[str] | None) -> None:
        self.file = file
        self.keys = keys
        self.nbytes = file.status.st_size

    def read(self, request: Request) -> dict[str, Any]:
        first_stop = request.device
        if request.keys is not None or request.skip.names:
            first_stop = HOST
        with self.file.open() as stream:
            contents = unpickle(stream, self.file, first_stop)
        if not isinstance(contents, dict):
            raise CheckpointError(
                f"{self.file.path} holds a {type(contents).__name__}, not a dict. "
                "Read it with torch.load(path, map_location='cpu')."
            )
        contents = select(contents, self.keys, self.file)
        if first_stop != request.device:
            contents = _place(contents, self.file, request)
        request.advance(self.nbytes)
        return contents


def unpickle(stream: BinaryIO, file: File, device: torch.device) -> Any:
    try:
        # Not mapped: saving over a mapped file changes its tensors, or crashes the process.
        return torch.load(stream, map_location=device, weights_only=True, mmap=False)
    except BaseException as error:
        # torch.load keeps its storages in closures, which even a cleared frame holds on to.
        error.__traceback__ = None
        error.__context__ = None
        if not isinstance(error, Exception):
            raise
        raise CheckpointError(
            f"torch.load(weights_only=True) cannot read {file.path}. Check that it is not truncated. If you trust it, "
            "allow its classes with torch.serialization.add_safe_globals, or read it with "
            f"torch.load(path, map_location='cpu', weights_only=False). torch says: {error}"
        ) from error


def _place(contents: Any, file: File, request: Request) -> Any:
    """`contents` as torch.load would have put it on the device, but for what `skip` leaves on the host.

    `.to` would untie views and turn Parameters into results of autograd, so the tensors are saved and loaded again.
    """

    def reloaded(value: Any) -> Any:
        saved = io.BytesIO()
        torch.save(value, saved)
        saved.seek(0)
        return unpickle(saved, file, request.device)

    walk = Walk(contents, request.skip)
    tensors = {id(tensor): tensor for tensor in walk.found}
    try:
        mark_leaving(walk, tensors)
    except DevsafeError:  # Some are in an object that only pickle can copy, such as a module.
        if request.skip.names:
            raise
        return reloaded(contents)
    # One storage at a time keeps its views tied, and spares the host a second copy of the file.
    groups: Any = defaultdict(dict)
    for key, tensor in tensors.items():
        groups[tensor.untyped_storage() if tensor.layout == torch.strided else None][key] = tensor
    for group in groups.values():
        tensors |= reloaded(group)
    return rebuild(walk, tensors, request.device)[0]
