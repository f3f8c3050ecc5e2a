"""Reads a torch.distributed.checkpoint folder. torch's own reader would run any code in its .metadata."""

import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from devsafe._core._errors import CheckpointError
from devsafe._core.batches._move import move
from devsafe._core.checkpoints._files import FETCH_AGAIN, Format, locate, require_keys
from devsafe._core.checkpoints._pickles import entries, unpickle

Route = tuple[str | int, ...]


class _Record:
    """Stands in for every class and function that the metadata names, and only keeps attributes."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return {"Size": tuple, "OrderedDict": dict}.get(name, _Record)


class Distributed:
    """A checkpoint's entries, each under a flat name such as "optimizer.state.0.exp_avg"."""

    format = Format.DISTRIBUTED

    def __init__(self, path: Path, keys: list[str] | None) -> None:
        try:
            metadata = _InertUnpickler(io.BytesIO(path.read_bytes())).load()
        except Exception as error:
            raise CheckpointError(f"{path} is truncated or damaged ({error!r:.200}). {FETCH_AGAIN}") from None
        self.path = path
        self.descriptions = metadata.state_dict_metadata  # by name. A tensor's has its `size`.
        # The keys and list positions that lead to each entry.
        self.routes: dict[str, Route] = {name: (name,) for name in self.descriptions}
        self.routes.update(metadata.planner_data or {})
        require_keys(keys or (), {route[0] for route in self.routes.values()}, path)
        wanted = [name for name in self.descriptions if keys is None or self.routes[name][0] in keys]
        # For each wanted entry: the span of a file that holds each piece, by the piece's offsets in the tensor.
        self.pieces: dict[str, dict[Any, Any]] = {name: {} for name in wanted}
        for index, span in metadata.storage_data.items():
            if index.fqn in self.pieces:
                offsets = getattr(index, "offset", None)
                self.pieces[index.fqn][offsets] = span
        spans = [span for pieces in self.pieces.values() for span in pieces.values()]
        self.files = locate((span.relative_path for span in spans), path)
        self.nbytes = sum(span.length for span in spans)

    def read(
        self, device: torch.device, skip: tuple[str, ...], advance: Callable[[int], None]
    ) -> dict[str, Any]:
        loaded: dict[str, Any] = {}
        for name in self.pieces:
            route = self.routes[name]
            # One entry at a time spares the host. It is moved under its keys, because `skip` may name them.
            value = move(_put({}, route, self._assemble(name, advance)), device, skip=skip)
            for key in route:
                value = value[key]
            loaded = _put(loaded, route, value)
        _restore_integer_keys(loaded)
        return loaded

    def _assemble(self, name: str, advance: Callable[[int], None]) -> Any:
        shape = getattr(self.descriptions[name], "size", None)
        whole = None
        filled = 0
        for offsets, span in self.pieces[name].items():
            piece = self._read_piece(span)
            advance(span.length)
            if shape is None or piece.shape == shape:
                return piece
            if whole is None:
                whole = piece.new_empty(shape)
            place = tuple(slice(at, at + size) for at, size in zip(offsets, piece.shape, strict=True))
            whole[place] = piece
            filled += piece.numel()
        if whole is None or filled != whole.numel():
            raise CheckpointError(f"{self.path} lists only part of {name!r}. Save from all ranks together.")
        return whole

    def _read_piece(self, span: Any) -> Any:
        path = self.files[span.relative_path]
        with path.open("rb") as file:
            file.seek(span.offset)
            content = file.read(span.length)
        if len(content) < span.length:
            raise CheckpointError(f"{path} is truncated: it ends before its last piece does. {FETCH_AGAIN}")
        if not content.startswith(b"PK"):  # A piece is a zip file of its own.
            raise CheckpointError(f"{path} is not in torch.save's format. Use torch's own dcp.load.")
        return unpickle(io.BytesIO(content), path, "cpu")


def _restore_integer_keys(loaded: dict[str, Any]) -> None:
    """The format turns keys into strings, under which optimizers and MultiStepLR silently ignore their state."""
    for parent, key in entries(loaded):
        if key == "state" and "param_groups" in parent:
            numbers = {str(item): item for group in parent["param_groups"] for item in group["params"]}
            parent[key] = {numbers.get(name, name): state for name, state in parent[key].items()}
        elif key == "milestones" and "last_epoch" in parent and isinstance(parent[key], dict):
            parent[key] = {int(epoch): count for epoch, count in parent[key].items()}


def _put(container: Any, route: Route, value: Any) -> Any:
    """Store `value` under these keys and list positions, making the dicts and lists on the way."""
    if not route:
        return value
    key = route[0]
    if isinstance(key, int):
        container = container or []
        container += [None] * (key + 1 - len(container))
    else:
        container = container or {}
        container.setdefault(key, None)
    container[key] = _put(container[key], route[1:], value)
    return container
