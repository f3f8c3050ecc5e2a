"""Reads what torch.save wrote, running no more of it than `weights_only=True` allows."""

import io
import pickle
from collections import defaultdict
from typing import Any, BinaryIO

import torch

from devsafe._core._backend import HOST
from devsafe._core._errors import CheckpointError
from devsafe._core.batches._move import move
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

    `move` knows what `skip` means in any container, but `.to` unties views and turns Parameters into results of
    autograd. So it moves only empty markers, whose lengths number the tensors. Those are saved and loaded once more.
    """
    frame, originals = _take_apart(contents)
    # With nothing to skip they start on the device, since `move` refuses to move some objects, such as modules.
    start = HOST if request.skip.names else request.device
    markers = [torch.empty(number, 0, device=start) for number in range(len(originals))]
    frame, markers = _take_apart(move(_put_together(frame, markers), request.device, skip=request.skip.names))
    tensors = {at: originals[len(marker)] for at, marker in enumerate(markers)}
    # One storage at a time keeps its views tied, and spares the host a second copy of the file.
    groups: Any = defaultdict(dict)
    for at, tensor in tensors.items():
        if not markers[at].is_cpu:
            groups[tensor.untyped_storage() if tensor.layout == torch.strided else None][at] = tensor
    for group in groups.values():
        saved = io.BytesIO()
        torch.save(group, saved)
        saved.seek(0)
        tensors |= unpickle(saved, file, request.device)
    return _put_together(frame, tensors)


class _TensorsApart(pickle.Pickler):
    tensors: list[torch.Tensor]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _TensorsBack(pickle.Unpickler):
    tensors: Any  # by position

    def persistent_load(self, position: int) -> torch.Tensor:
        return self.tensors[position]


def _take_apart(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    """A pickle of all but the tensors, and the tensors."""
    frame = io.BytesIO()
    pickler = _TensorsApart(frame)
    pickler.tensors = []
    pickler.dump(value)
    return frame.getvalue(), pickler.tensors


def _put_together(frame: bytes, tensors: Any) -> Any:
    unpickler = _TensorsBack(io.BytesIO(frame))
    unpickler.tensors = tensors
    return unpickler.load()
