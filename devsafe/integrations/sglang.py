"""A weight loader for SGLang 1.0, and `sync`, which drives it.

SGLang drops what a loader returns, and a loader's error ends the engine. So each rank leaves its outcome in a
folder that `sync` has made.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import devsafe
from devsafe import DevsafeError, WeightMismatchError

__all__ = ["LOADER", "sync"]

#: What to list in the engine's `custom_weight_loader`, so that `sync` can drive it.
LOADER = f"{__name__}.load"

# In each rank, by run. They stay between syncs, so that the publisher sees how far the engine lags.
_subscribers: dict[str, devsafe.WeightSubscriber] = {}


class _EmptyTensor:
    """Unpickles as one. A real host tensor cannot be pickled once SGLang has patched torch in this process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, ()


def sync(engine: Any, name: str, *, strict: bool = True) -> int:
    """Load the latest version of a publisher into every rank of an engine, and flush its cache.

    Args:
        engine: an `sglang.Engine` on this machine, made with `custom_weight_loader=[LOADER]`.
        name: the publisher's `.name`.
        strict: if False, parameters for which nothing was published keep their values.

    Returns:
        The version that every rank now holds.

    Raises:
        PeerGoneError: there is no such publisher.
        WeightMismatchError: some parameters got no weight.
        DevsafeError: nothing has been published, the engine is not set up for devsafe, or a rank failed.
        TypeError: `engine` is not an `sglang.Engine`.

    Example:
        With an `engine`, and a `trainer` that is the same model in Transformers:

        >>> import devsafe
        >>> from devsafe.integrations.sglang import sync
        >>> with devsafe.WeightPublisher(trainer) as publisher:
        ...     version = publisher.publish()  # after each optimizer step
        ...     sync(engine, publisher.name)
        1
    """
    _require_set_up(engine)
    # This iterator is never read. It keeps the version in shared memory until all ranks have taken it.
    with devsafe.WeightSubscriber(name) as subscriber, tempfile.TemporaryDirectory() as folder:
        held = subscriber.stream()
        if held is None:
            raise DevsafeError(f"Publisher {name!r} has published nothing yet. Call its publish() first.")
        request = {"name": name, "run": held.run_id, "version": held.version, "strict": strict}
        pairs = [(json.dumps([folder, request]), _EmptyTensor())]
        _require_success(engine.begin_weight_update())
        try:
            loading = engine.update_weights_from_tensor(pairs, load_format=LOADER)
        finally:
            ending = engine.end_weight_update()
        for path in sorted(Path(folder).iterdir()):
            kind, message = json.loads(path.read_text())
            raise getattr(devsafe, kind, DevsafeError)(
                f"SGLang did not load version {held.version} of publisher {name!r}, and may hold a mix of "
                f"versions. Sync again before generating. A rank says: {message}"
            )
        _require_success(loading)
        _require_success(ending)
        return held.version


def _require_set_up(engine: Any) -> None:
    settings = getattr(engine, "server_args", None)
    if settings is None:
        raise TypeError(f"engine must be an sglang.Engine, not a {type(engine).__name__}.")
    if LOADER not in (settings.custom_weight_loader or ()):
        raise DevsafeError(
            f"SGLang does not know the loader. Make the engine with custom_weight_loader=[{LOADER!r}]."
        )
    if settings.nnodes > 1 or settings.dp_size > 1:
        raise DevsafeError(
            "devsafe's loader serves one replica on one machine, so nnodes and dp_size must be 1. "
            "Make an engine for each replica, and sync each."
        )


def _require_success(reply: tuple[bool, str]) -> None:
    succeeded, message = reply
    if not succeeded:
        raise DevsafeError(f"SGLang refused the update: {message}")


def load(model: nn.Module, named_tensors: list[tuple[str, Tensor]]) -> None:
    """What SGLang calls in each rank. The name of the one tensor is `sync`'s request."""
    folder, request = json.loads(named_tensors[0][0])
    try:
        _load(model, **request)
    except Exception as error:
        report = [type(error).__name__, str(error) if isinstance(error, DevsafeError) else repr(error)]
        Path(folder, str(os.getpid())).write_text(json.dumps(report))


def _load(model: Any, name: str, run: str, version: int, strict: bool) -> None:
    # One that has not heard of this version is attached to a relay that has restarted since.
    if run not in _subscribers or _subscribers[run].latest < version:
        while _subscribers:
            _subscribers.popitem()[1].close()
        _subscribers[run] = devsafe.WeightSubscriber(name)
    pairs = _subscribers[run].stream(version=version)
    if pairs is None or pairs.run_id != run:
        raise DevsafeError("The publisher has restarted meanwhile.")
    with pairs:
        with _requiring_every_parameter(model) if strict else contextlib.nullcontext():
            model.load_weights(pairs)
        if unread := next(pairs, None):
            raise WeightMismatchError(f"The model's loader stopped before {unread[0]}.")


@contextlib.contextmanager
def _requiring_every_parameter(model: nn.Module) -> Iterator[None]:
    """SGLang's models skip the names that they do not know. A NaN in each row shows what was never written."""
    before = {name: marks.clone() for name, marks in _row_starts(model).items()}
    unwritten = []
    try:
        for marks in _row_starts(model).values():
            marks.fill_(torch.nan)
        yield
    finally:
        for name, marks in _row_starts(model).items():
            if name in before and marks.isnan().any():
                unwritten.append(name)
                marks.copy_(torch.where(marks.isnan(), before[name], marks))
    if unwritten:
        raise WeightMismatchError(
            f"These got no weight, or NaN, in whole or in part: {', '.join(unwritten)}. Publish the whole model, "
            "with the names of the checkpoint that SGLang loaded. For a part of it, pass strict=False."
        )


def _row_starts(model: nn.Module) -> dict[str, Tensor]:
    """Quantized weights have no NaN, and scalars, such as the KV cache's scales, need not be in a checkpoint."""
    return {
        name: parameter.data[..., :1]
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.itemsize > 1 and parameter.dim()
    }
