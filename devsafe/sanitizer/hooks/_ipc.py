"""Hooks on tensors that leave for another process, or arrive from one."""

import contextlib
import multiprocessing.queues
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from devsafe.sanitizer import _library
from devsafe.sanitizer.hooks import _effects, _errors, _private
from devsafe.sanitizer.hooks._operators import is_dense
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import Memory, Tracker
from devsafe.sanitizer.report import _wording
from devsafe.sanitizer.report._findings import SanitizerError
from devsafe.sanitizer.report._sites import blame, here, site
from devsafe.sanitizer.rules._regions import whole

Call = Callable[[], Any]


def install() -> None:
    wrap(*_private.EXPORT, _export)
    wrap(*_private.IMPORT, _import)
    for method in _private.SHARE_HOST:
        wrap(*method, _share_host)
    wrap(multiprocessing.queues.Queue, "put", _put, pause=False)


def _why_unsafe(device: torch.device) -> str | None:
    if device.type == "mps":
        return "torch cannot share mps memory"
    if device.type != "cuda" or _card(device.index) is None:
        return None
    reason = _library.why_ipc_fails(device)
    if reason is None:
        return None
    return f"in a trial on this machine {reason}"


def _card(index: int) -> str | None:
    return _library.device_id(f"cuda:{index}") if index < torch.cuda.device_count() else None


def _stop(tracker: Tracker, storage: torch.UntypedStorage, reason: str | None) -> None:
    if reason is None or not storage.nbytes():
        return
    with tracker.lock:
        memory = tracker.memory_of(storage)
        created = memory.created if memory else None
        finding = _wording.unsafe_export(str(storage.device), reason, here(), created)
        if tracker.report(finding):
            raise SanitizerError(f"The export was stopped.\n{finding}")


def _export(tracker: Tracker, call: Call, storage: torch.UntypedStorage) -> Any:
    _stop(tracker, storage, _why_unsafe(storage.device))
    shared = call()
    index, handle, _, offset, *_ = shared
    with tracker.lock:
        place, memory = here(), tracker.memory_of(storage)
        if memory is None or handle is None:
            return shared
        # The receiver waits for an event that torch has just recorded on the current stream, and for nothing else.
        stream = tracker.stream(memory.card)
        tracker.order.stream_check(stream, memory, whole(storage.nbytes()), False, place)
        tracker.shared.hand_over(stream.clock())
        if memory.shared_in is None:
            _share(tracker, storage, memory, tracker.journal.folder / f"shared-{uuid.uuid4().hex}")
        sent = site(f"sent from cuda:{index}", place)
        tracker.journal.note((handle, offset), sent, card=_card(index), folder=str(memory.shared_in))
    return shared


def _share(tracker: Tracker, storage: torch.UntypedStorage, memory: Memory, folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # The check is over.
        folder.mkdir(exist_ok=True)
    memory.shared_in, memory.sole_user = folder, None
    tracker.watch_for_free(storage, memory)


def _import(
    tracker: Tracker, call: Call, index: int, handle: bytes, size: int, offset: int, *rest: Any
) -> Any:
    sent = tracker.journal.find((handle, offset))
    mislabelled = sent and sent["card"] and _card(index) != sent["card"]
    if sent and mislabelled:
        with tracker.lock:
            tracker.report(
                _wording.mislabelled_import(f"cuda:{index}", sent["card"], _card(index), here(), sent["site"])
            )
    try:
        storage = call()
    except RuntimeError as error:
        if mislabelled:  # The finding gives the cause of the driver's refusal.
            _errors.excuse(error)
        raise
    with tracker.lock:
        # Known from now on, so it is not taken for an allocation.
        memory = tracker.memory_of(storage, here())
        if memory and sent:
            _share(tracker, storage, memory, Path(sent["folder"]))
    return storage


def _share_host(tracker: Tracker, call: Call, storage: torch.UntypedStorage) -> Any:
    """Moving to shared memory copies the whole storage at once. torch also tries it on mps and npu."""
    if storage.device.type != "cpu":
        _stop(tracker, storage, f"torch cannot share {storage.device.type} memory")
    else:
        with tracker.lock:
            if memory := tracker.memory_of(storage):
                tracker.order.host_check(memory, whole(storage.nbytes()), False, here())
    return call()


def _put(tracker: Tracker, call: Call, queue: Any, obj: object, *args: Any, **kwargs: Any) -> None:
    """A queue pickles later, on a thread whose errors nobody sees. So judge the message now."""
    place = here()
    for tensor in _tensors(obj):
        if not tensor.is_cpu:
            _stop(tracker, tensor.untyped_storage(), _why_unsafe(tensor.device))
            continue
        with tracker.lock:
            _effects.read(tracker, tensor, place)
    if queue._thread:
        blame(queue._thread, place)
    call()


def _tensors(message: object) -> Iterator[torch.Tensor]:
    try:
        leaves = _private.tree_leaves(message)
    except RecursionError:  # A message that contains itself is judged when it is pickled.
        return
    for leaf in leaves:
        found = [*leaf.parameters(), *leaf.buffers()] if isinstance(leaf, torch.nn.Module) else [leaf]
        yield from (item for item in found if isinstance(item, torch.Tensor) and is_dense(item))
