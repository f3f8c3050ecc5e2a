"""What a type of device can do: names, identity, streams, waits and pinned memory.

"GPU", or `card` in a name, is any device but the host, such as an NPU or MPS. Only this module knows vendors' quirks,
and it finds them by what torch's device module offers wherever it can.
"""

import contextlib
import ctypes
import functools
import mmap
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from devsafe._core import _torch_private
from devsafe._core._errors import DeviceResolutionError, DevsafeError

DeviceLike = torch.device | str | int
HOST = torch.device("cpu")
# What stands in for a UUID on some Ascend drivers, and on ROCm GPUs that have no serial number ("GPU-XX").
_NO_UUIDS = ("", "xx", "0" * 32, "5858" + "0" * 28)
# Ascend's formats that hold the elements in order: undefined, NCHW, NHWC, ND and NCDHW.
_PLAIN_ASCEND_FORMATS = (-1, 0, 1, 2, 30)


def is_card(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _offers(device: torch.device, name: str) -> bool:
    return hasattr(getattr(torch, device.type, None), name)


def is_only_card(device: torch.device) -> bool:
    """Whether a machine has one GPU of this type at most. Such a backend, like MPS, has no current GPU."""
    return not _offers(device, "current_device")


def has_streams(device: torch.device) -> bool:
    """Whether it has CUDA's kind. MPS's, from torch 2.16, have no events and leave pageable copies late."""
    offered = _offers(device, "stream") and _offers(device, "current_stream")
    return is_card(device) and offered and not is_only_card(device)


def can_wait(device: torch.device) -> bool:
    return is_card(device) and _offers(device, "synchronize")


def lacks(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether no tensor on `device` can have `dtype`, not even a view."""
    return dtype in (torch.float64, torch.complex128) and device.type == "mps"


def is_tiled(tensor: Tensor) -> bool:
    """Whether Ascend keeps it in a format such as FRACTAL_NZ, where strides do not say where an element is."""
    if "torch_npu" not in sys.modules or tensor.device.type != "npu":
        return False
    return int(sys.modules["torch_npu"].get_npu_format(tensor)) not in _PLAIN_ASCEND_FORMATS


def visible(kind: str) -> list[torch.device]:
    module = getattr(torch, kind, None)
    if module is None or not module.is_available():
        return []
    return [torch.device(kind, index) for index in range(module.device_count())]


def indexed(device: DeviceLike) -> torch.device:
    """The device as a tensor on it reports it. A bare "cuda" means the calling thread's current GPU."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise DeviceResolutionError(
            f'{device!r} is not a device here. Pass one such as "cpu" or "cuda:0". torch says: {error}'
        ) from None
    if not is_card(device):
        return torch.device(device.type)
    if device.index is not None:
        return device
    if not visible(device.type):
        raise DeviceResolutionError(
            f"This process sees no {device.type} device. devsafe.resolve_device() gives one that it can use."
        )
    if is_only_card(device):
        return torch.device(device.type, 0)
    return torch.device(device.type, torch.get_device_module(device.type).current_device())


def existing(device: DeviceLike) -> torch.device:
    """`indexed(device)`, checked against the devices that this process sees."""
    device = indexed(device)
    if not is_card(device):
        return device
    count = len(visible(device.type))
    if device.index >= count:
        raise DeviceResolutionError(
            f"There is no {device}: this process sees {count} {device.type} device(s), numbered from 0 "
            "whatever its mask names. devsafe.resolve_device() gives one that it can use."
        )
    return device


def device_id(device: DeviceLike) -> str | None:
    """The UUID of the physical GPU behind `device`. Unlike an index, it is the same in every process.

    It initialises the GPU runtime, which `resolve_device` does not.

    Args:
        device: A device, its name or its index. A bare `"cuda"` is the calling thread's current GPU.

    Returns:
        The UUID in lower case, without the `GPU-` or `MIG-` prefix. None for the CPU, for MPS, where the driver
        reports no UUID, and where two visible GPUs report the same one.

    Raises:
        DeviceResolutionError: This process does not see `device`.

    Example:
        >>> import devsafe
        >>> devsafe.device_id("cuda:0") == devsafe.device_id("cuda:1")
        False
        >>> print(devsafe.device_id("cpu"))
        None
    """
    device = existing(device)
    if not is_card(device) or not _offers(device, "get_device_properties"):
        return None
    uuids = list(map(_uuid, visible(device.type)))
    uuid = uuids[device.index]
    # One that two GPUs report identifies neither.
    if uuid.replace("-", "") in _NO_UUIDS or uuids.count(uuid) > 1:
        return None
    return uuid


@functools.cache
def _uuid(card: torch.device) -> str:
    properties = torch.get_device_module(card.type).get_device_properties(card.index)
    return str(getattr(properties, "uuid", "")).removeprefix("GPU-").removeprefix("MIG-").lower()


def selected(card: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `card` current. Pinning memory and leaving a stream both make a context on the current GPU."""
    if not is_card(card) or is_only_card(card):
        return contextlib.nullcontext()
    return torch.get_device_module(card.type).device(card)


def current_stream(card: torch.device) -> Any:
    return torch.get_device_module(card.type).current_stream(card)


@functools.cache
def side_stream(card: torch.device) -> Any:
    """Kept for good, because the allocator caches memory per stream. The program may be given the same one."""
    return torch.get_device_module(card.type).Stream(card)


@functools.cache
def private_stream(card: torch.device) -> Any:
    """A stream that nothing else has, if the backend can make one. `Stream()` hands out 32 again and again."""
    module = torch.get_device_module(card.type)
    if _offers(card, "cudart") and hasattr(module.cudart(), "cudaStreamCreate"):
        handle = ctypes.c_void_p()
        with selected(card):
            failed = int(module.cudart().cudaStreamCreate(ctypes.addressof(handle)))
        if failed:
            raise DevsafeError(
                f'{card} refused a new stream, with CUDA error {failed}. Use transport="host".'
            )
        return module.ExternalStream(handle.value, card)
    return module.Stream(card)


@contextlib.contextmanager
def on_stream(card: torch.device, stream: Any) -> Iterator[None]:
    """`stream` is None on a backend that has none."""
    if stream is None:
        yield
        return
    with selected(card), torch.get_device_module(card.type).stream(stream):
        yield


def wait_for_device(card: torch.device) -> None:
    module = torch.get_device_module(card.type)
    if is_only_card(card):
        module.synchronize()
    else:
        module.synchronize(card)


def wait_on(event: Any, card: torch.device) -> None:
    """Wait for an event or a stream of `card`. Left to itself, torch would make a context on the current GPU."""
    with selected(card):
        event.synchronize()


def mark(card: torch.device) -> Callable[[], None]:
    """A function that waits for all that this thread's stream on `card` has been given so far."""
    if has_streams(card):
        return functools.partial(wait_on, current_stream(card).record_event(), card)
    return functools.partial(wait_for_device, card)


def cards_in_use() -> list[torch.device]:
    """The GPUs that this process has used. Waiting for any other would make a context on it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    module = torch.get_device_module(accelerator.type)
    if hasattr(module, "is_initialized") and not module.is_initialized():
        return []
    if _torch_private.is_in_bad_fork(module):
        return []
    return [card for card in visible(accelerator.type) if _was_used(card)]


def _was_used(card: torch.device) -> bool:
    has_context = _torch_private.has_context(card)
    if has_context is not None:
        return has_context
    if not _offers(card, "memory_stats"):
        return True
    # These hold peaks and totals too, so they outlast an offload.
    return any(torch.get_device_module(card.type).memory_stats(card.index).values())


def wait_for_cards() -> None:
    """Finish all that this process has queued. A host tensor does not say which GPU may be filling it."""
    for card in cards_in_use():
        wait_for_device(card)


def wait_for_copies_into(tensors: Iterable[Tensor]) -> None:
    """`wait_for_cards`, but only if a non-blocking copy could still be filling one of these on the host."""
    cards = cards_in_use()
    if not cards:
        return
    on_host = filter(operator.attrgetter("is_cpu"), tensors)
    # On these, a download into pageable memory is over when its call returns. On MPS and XPU it is not.
    if cards[0].type in ("cuda", "npu"):
        on_host = filter(_may_be_pinned, on_host)
    if next(on_host, None) is not None:
        wait_for_cards()


def _may_be_pinned(tensor: Tensor) -> bool:
    try:
        return tensor.is_pinned()
    except (RuntimeError, TypeError):  # Some subclasses and layouts cannot say.
        return True


def staging_buffer(nbytes: int, card: torch.device) -> Tensor:
    """Host memory for copies to or from `card`: pinned if possible. WSL2, for one, allows little of that."""
    if has_streams(card):
        with selected(card), contextlib.suppress(RuntimeError):
            return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=True)
    return torch.empty(nbytes, dtype=torch.uint8, device=HOST)


def register(memory: Tensor, card: torch.device) -> Callable[[], None] | None:
    """Pin mapped host memory in place, so that GPUs reach it directly. Gives the undoing, or None if refused."""
    if card.type == "cuda" and _registering_works(card):
        return _register(memory, card)
    return None


def _register(memory: Tensor, card: torch.device) -> Callable[[], None] | None:
    runtime, for_every_card, pid = torch.cuda.cudart(), 1, os.getpid()
    with selected(card):
        if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, for_every_card)):
            # The driver keeps the error for the next kernel launch, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=card)
            return None

    def unregister() -> None:
        if os.getpid() == pid:
            with selected(card):
                runtime.cudaHostUnregister(memory.data_ptr())

    return unregister


@functools.cache
def _registering_works(card: torch.device) -> bool:
    """Send a pattern to the GPU and back through a registered page. A return code alone proves nothing."""
    page = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.uint8)
    pattern = torch.arange(1, 129, dtype=torch.uint8, device=HOST)
    sent, returned = page[:128].copy_(pattern), page[128:256]
    with contextlib.ExitStack() as stack, contextlib.suppress(RuntimeError):
        if unregister := _register(page, card):
            stack.callback(unregister)
            returned.copy_(sent.to(card, non_blocking=True), non_blocking=True)
            mark(card)()
    return torch.equal(returned, pattern)
