"""Reads a torch.distributed.checkpoint folder. torch's own reader would run any code in its .metadata."""

import io
import pickle
from typing import Any

from devsafe._core._backend import HOST
from devsafe._core._errors import CheckpointError
from devsafe._core.batches._move import move
from devsafe._core.checkpoints._files import File, locate, select
from devsafe._core.checkpoints._pickles import unpickle
from devsafe._core.checkpoints._request import Request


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

    def __init__(self, file: File, keys: list[str] | None) -> None:
        self.file = file
        with file.open() as stream:
            metadata = _InertUnpickler(stream).load()
        self.descriptions = metadata.state_dict_metadata
        # The keys and list positions that lead to each entry.
        self.routes = metadata.planner_data or {name: (name,) for name in self.descriptions}
        wanted = select({route[0]: None for route in self.routes.values()}, keys, file)
        # For each wanted entry: the span of a file that holds each piece, by the piece's offsets in the tensor.
        self.pieces: dict[str, Any] = {
            name: {} for name in self.descriptions if self.routes[name][0] in wanted
        }
        spans = []
        for index, span in metadata.storage_data.items():
            if index.fqn in self.pieces:
                self.pieces[index.fqn][getattr(index, "offset", None)] = span
                spans.append(span)
        self.files = locate({span.relative_path for span in spans}, file)
        self.nbytes = sum(span.length for span in spans)

    def read(self, request: Request) -> dict[str, Any]:
        loaded: dict[str, Any] = {}
        for name in self.pieces:
            route = self.routes[name]
            # One entry at a time spares the host. It is moved under its keys, because `skip` may name them.
            value = move(
                _put({}, route, self._assemble(name, request)), request.device, skip=request.skip.names
            )
            for key in route:
                value = value[key]
            loaded = _put(loaded, route, value)
        _restore_integer_keys(loaded)
        return loaded

    def _assemble(self, name: str, request: Request) -> Any:
        whole = None
        filled = 0
        for offsets, span in self.pieces[name].items():
            piece = self._read_piece(span)
            request.advance(span.length)
            if offsets is None or piece.shape == self.descriptions[name].size:
                return piece
            if whole is None:
                whole = piece.new_empty(self.descriptions[name].size)
            whole[tuple(slice(at, at + size) for at, size in zip(offsets, piece.shape, strict=True))] = piece
            filled += piece.numel()
        if whole is None or filled != whole.numel():
            raise CheckpointError(
                f"{self.file.path} lists only part of {name!r}. Save from all ranks together."
            )
        return whole

    def _read_piece(self, span: Any) -> Any:
        file = self.files[span.relative_path]
        with file.open() as stream:
            stream.seek(span.offset)
            content = stream.read(span.length)
        if len(content) < span.length or not content.startswith(b"PK"):  # A piece is a zip file of its own.
            raise CheckpointError(
                f"{file.path} is truncated, or not in torch.save's format. If it is complete, use torch's dcp.load."
            )
        return unpickle(io.BytesIO(content), file, HOST)


def _restore_integer_keys(value: Any) -> None:
    """The format turns keys into strings, under which optimizers and MultiStepLR silently ignore their state."""
    match value:
        case {"state": dict(states), "param_groups": list(groups)}:
            numbers = {str(number): number for group in groups for number in group["params"]}
            value["state"] = {numbers.get(name, name): state for name, state in states.items()}
        case {"milestones": dict(milestones), "last_epoch": _}:
            value["milestones"] = {int(epoch): count for epoch, count in milestones.items()}
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _restore_integer_keys(item)


def _put(container: Any, route: tuple[Any, ...], value: Any) -> Any:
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
