"""Reads one safetensors file into memory that the tensors own."""

from typing import Any

import safetensors
import torch

from devsafe._core._backend import HOST, is_card
from devsafe._core._errors import CheckpointError
from devsafe._core.batches._move import move
from devsafe._core.checkpoints._files import File, select
from devsafe._core.checkpoints._read_ahead import fill, upload
from devsafe._core.checkpoints._request import Request
from devsafe._core.tensors._pump import SMALL_BYTES


class Safetensors:
    def __init__(self, file: File, keys: list[str] | None) -> None:
        self.file = file
        try:
            self.entries = select(_entries(file), keys, file)
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"safetensors cannot read {file.path}: {error}. Check that it is not truncated. "
                "For an unknown dtype, upgrade safetensors and torch."
            ) from None
        self.nbytes = sum(nbytes for _, _, nbytes, _ in self.entries.values())

    def read(self, request: Request) -> dict[str, Any]:
        device, skip = request.device, request.skip
        tensors = {}
        large = {}  # by where they start in the file
        with self.file.open() as stream:
            for key, (shape, dtype, nbytes, start) in self.entries.items():
                # Small ones are read on the host, so that `move` can send many in one copy.
                if nbytes > SMALL_BYTES and device != HOST and not skip.enter(key).matched:
                    tensors[key] = large[start] = torch.empty(size=shape, dtype=dtype, device=device)
                else:
                    tensors[key] = torch.empty(size=shape, dtype=dtype, device=HOST)
                    fill(stream, start, tensors[key])
                    request.advance(nbytes)
        if device == HOST:
            return tensors
        if large and is_card(device):
            upload(self.file, large, request)
        return move(tensors, device, skip=skip.names)


def _entries(file: File) -> dict[str, tuple[Any, ...]]:
    """Each tensor's shape, dtype, bytes and offset, in the file's order."""
    entries = {}
    forms = {}  # Mapping a tensor is slow, so one stands for all that have its dtype and shape.
    with file.open() as stream, safetensors.safe_open(file.target, "pt") as mapped:
        # safetensors has checked that the tensors follow the header with no gap.
        start = 8 + int.from_bytes(stream.read(8), "little")
        for key in mapped.offset_keys():
            described = mapped.get_slice(key)
            form = (described.get_dtype(), *described.get_shape())
            if form not in forms:
                example = mapped.get_tensor(key)
                # torch.empty reads a plain tuple three times as fast as a torch.Size.
                forms[form] = (tuple(example.shape), example.dtype, example.nbytes)
            entries[key] = (*forms[form], start)
            start += forms[form][2]
    return entries
