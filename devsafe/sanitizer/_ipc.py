"""Hooks on tensors that leave for another process, or arrive from one."""

import multiprocessing.queues
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devsafe.sanitizer import _private, _wording
from devsafe.sanitizer._findings import SanitizerError
from devsafe.sanitizer._hooks import wrap
from devsafe.sanitizer._operators import is_dense
from devsafe.sanitizer._regions import whole
from devsafe.sanitizer._sites import blame, here, site
from devsafe.sanitizer._tracker import Tracker

# The library is imported inside functions: its `import torch` may be the very one that starts the sanitizer.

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
    from devsafe._sharing._ipc_probe import probe_ipc

    works, reason = probe_ipc(device)
    # A probe that could not run proves nothing, and is no ground for stopping a program.
    return None if works or "could not run" in reason else f"in a trial on this machine {reason}"


def _card(index: int) -> str | None:
    from devsafe._devices import device_id

    return device_id(torch.device("cuda", index)) if index < torch.cuda.device_count() else None


def _stop(tracker: Tracker, storage: torch.UntypedStorage, reason: str | None) -> None:
    if reason is None or not storage.nbytes():
        return
    with tracker.lock:
        memory = tracker.memory_of(storage)
        created = memory.buffer.created if memory else None
        finding = _wording.unsafe_export(str(storage.device), reason, here(), created)
        if tracker.journal.add(finding):
            raise SanitizerError(f"The export was stopped.\n{finding}")


def _export(tracker: Tracker, call: Call, storage: torch.UntypedStorage) -> Any:
    _stop(tracker, storage, _why_unsafe(storage.device))
    shared = call()
    index, handle, _, offset, *_ = shared
    with tracker.lock:
        tracker.journal.note_export((handle, offset), _card(index), site(f"sent from cuda:{index}", here()))
    return shared


def _import(
    tracker: Tracker, call: Call, index: int, handle: bytes, size: int, offset: int, *rest: Any
) -> Any:
    if sent := tracker.journal.find_export((handle, offset)):
        card, found = sent[0], _card(index)
        if found != card:
            with tracker.lock:
                tracker.journal.add(
                    _wording.mislabelled_import(f"cuda:{index}", card, found, here(), sent[1])
                )
    storage = call()
    with tracker.lock:
        tracker.memory_of(storage, here())  # Known from now on, so it is not taken for an allocation.
    return storage


def _share_host(tracker: Tracker, call: Call, storage: torch.UntypedStorage) -> Any:
    """Moving to shared memory copies the whole storage at once. torch also tries it on mps and npu."""
    if storage.device.type != "cpu":
        _stop(tracker, storage, f"torch cannot share {storage.device.type} memory")
    else:
        with tracker.lock:
            if memory := tracker.memory_of(storage):
                tracker.order.host_access(memory.buffer, whole(storage.nbytes()), False, here())
    return call()


def _put(tracker: Tracker, call: Call, queue: Any, obj: object, *args: Any, **kwargs: Any) -> None:
    """A queue pickles later, on a thread whose errors nobody sees. So judge the message now."""
    place = here()
    for tensor in _tensors(obj):
        if not tensor.is_cpu:
            _stop(tracker, tensor.untyped_storage(), _why_unsafe(tensor.device))
            continue
        with tracker.lock:
            tracker.read(tensor, place)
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
