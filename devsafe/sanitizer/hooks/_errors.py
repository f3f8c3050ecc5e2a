"""Turns a device error that torch raises into a finding, with the lines that led to it.

Some errors are faults even if the program swallows them. Others are how programs probe a device, and count only
once they are shown: printed, logged, or the end of a thread, a test or the process.
"""

import re
from typing import NamedTuple

import torch
import torch.distributed as dist

from devsafe.sanitizer.hooks import _mixed, _private
from devsafe.sanitizer.hooks._operators import Operator, tensors_in
from devsafe.sanitizer.hooks._tracker import HOST, Tracker
from devsafe.sanitizer.report import _wording
from devsafe.sanitizer.report._findings import Finding, Site
from devsafe.sanitizer.report._sites import Place, here, raised_at, sites, was_raised_by_user

# When an error is reported without having been shown.
_ALWAYS, _IN_OWN_CODE, _IF_ALL_ARE_LISTED, _NEVER = range(4)
_JUDGED = "_devsafe_judged"


class _Kind(NamedTuple):
    pattern: str
    unshown: int
    fix: str
    rule: str = "device-error"


_FORK = _Kind(
    r"Cannot re-initialize \w+ in forked subprocess|error: initialization error",
    _ALWAYS,
    'start the process with the "spawn" method, or fork it before the first use of the GPU.',
)
_UNPICKLING = _Kind(
    r"Attempting to deserialize object on",
    _ALWAYS,
    'send tensor.cpu() or devsafe.share(obj); read a file with devsafe.load() or map_location="cpu".',
)
_EMPTIED = _Kind(
    r"out of bounds for storage of size 0|data is not allocated yet|illegal memory access",
    _NEVER,
    "use the tensor only while it has its memory. Under FSDP, that is inside forward or summon_full_params().",
)
_MIXED = _Kind(
    r"Expected all tensors to be on the same device|tensors are not at the same device|two different devices"
    r"|Input type \(.*(cuda|npu|MPS).* should be the same|Placeholder storage has not been allocated",
    _ALWAYS,
    "pass the inputs through devsafe.move(batch, device), with the device of the module.",
    "mixed-devices",
)
_RANDOM_STATE = _Kind(
    r"RNG state must be a torch\.ByteTensor|expected a torch\.ByteTensor, but got torch\.(cuda|npu|mps)",
    _IF_ALL_ARE_LISTED,
    "a generator's state stays on the host: pass state.cpu(), or leave it out of the move with skip=.",
)
_KINDS = (
    _RANDOM_STATE,
    _FORK,
    _UNPICKLING,
    _EMPTIED,
    _MIXED,
    _Kind(
        r"Attempted to set the storage of a tensor on device|parameters should be materialized on CPU",
        _NEVER,
        "a tensor's memory is not on the device that it claims. Under FSDP2's CPUOffloadPolicy, leave the model "
        "on the host: FSDP moves the shards itself.",
        "mixed-devices",
    ),
    _Kind(
        r"No backend type associated with device type cpu|Tensors must be \w+ and dense",
        _ALWAYS,
        'move the tensor to this rank\'s GPU, or make the group with backend="cpu:gloo,cuda:nccl".',
        "host-collective",
    ),
    _Kind(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        _ALWAYS,
        "two ranks gave NCCL tensors on one physical GPU. Put each rank's on devsafe.resolve_device(), "
        "and start no more ranks on a node than it has GPUs.",
        "shared-card",
    ),
    _Kind(
        r"device type for generator|Expected a '\w+' generator device",
        _ALWAYS,
        "give the call device=generator.device, or make the generator on the tensor's device.",
    ),
    _Kind(r"can't convert \S+ device type tensor to numpy", _IN_OWN_CODE, "call tensor.cpu() first."),
    _Kind(
        r"[Oo]nly dense CPU tensors can be pinned", _IN_OWN_CODE, "pin a tensor before it goes to the GPU."
    ),
    _Kind(
        r"invalid device ordinal|Invalid device (id|argument)|[Dd]evice index .*out of range",
        _IN_OWN_CODE,
        "an index counts the GPUs that this process sees. devsafe.resolve_device() gives its own.",
    ),
    _Kind(
        r"No \w+ GPUs are available|Torch not compiled with \w+ enabled|Found no NVIDIA driver",
        _NEVER,
        "give the process a GPU, or take its device from devsafe.resolve_device().",
    ),
    _Kind(
        r"Attempted to send \w+ tensor received from|_share_\w+: only available on CPU|pidfd_getfd",
        _ALWAYS,
        "send devsafe.share(obj) and call .open() on the other side.",
    ),
    _Kind(
        r"(CUDA|HIP|NPU|XPU|MPS backend)( error:)? out of memory",
        _NEVER,
        "use less memory here, and see with `devsafe doctor` whether other processes hold some of this GPU's.",
    ),
    _Kind(
        r"MPS framework doesn't support|not currently implemented for the MPS"
        r"|Could not run '.*' with arguments from the '\w*(CUDA|MPS|XPU|npu)' backend",
        _NEVER,
        "this device lacks the dtype or the operator: convert the tensor, or do this step on the host.",
    ),
    _Kind(r"(CUDA|HIP|NPU|XPU|NCCL|HCCL) error|CUDA graph|Watchdog caught", _NEVER, "see torch's message."),
)
_ABOUT_A_CARD = _Kind(
    r"(?i)\b(devices?|cpu|cuda|mps|npu|xpu)\b(?!\.\w*Tensor)",
    _IN_OWN_CODE,
    "put each argument on the device that torch's message asks for.",
)
_REFUSED_COLLECTIVE = _Kind(
    "", _IN_OWN_CODE, "give the collective dense, contiguous tensors of a dtype that it takes."
)


def raised(
    tracker: Tracker, error: Exception, arguments: list[object], operator: Operator | None = None
) -> None:
    """An operator or a hooked function has failed with these arguments."""
    if hasattr(error, _JUDGED):
        return
    with tracker.lock, _private.no_torch_function():
        tensors = [tensor for tensor in tensors_in(arguments) if not _private.is_fake(tensor)]
        on_cards = [tensor for tensor in tensors if tracker.card(tensor.device) not in (HOST, None)]
        kind, place = _kind_of(error), here()
        if _explained_by_ranks(tracker, error, kind):
            return excuse(error)
        if operator and kind in (None, _MIXED) and _mixed.explain(tracker, operator.name, tensors, error):
            return excuse(error)
        if kind is _RANDOM_STATE and not on_cards:
            return excuse(error)  # Its dtype is wrong, not its device.
        if kind is None and operator and on_cards:
            if operator.collective:
                kind = _REFUSED_COLLECTIVE
            elif re.search(_ABOUT_A_CARD.pattern, _text(error)):
                kind = _ABOUT_A_CARD
        if kind is None:
            return None
        finding = _finding(tracker, error, kind, place, on_cards or tensors)
        if _counts_unshown(tracker, kind, place):
            excuse(error)
            tracker.report(finding)
        else:
            tracker.unshown = id(error), _text(error), finding
    return None


def _counts_unshown(tracker: Tracker, kind: _Kind, place: Place) -> bool:
    if kind.unshown == _IN_OWN_CODE:
        return not place[1]
    if kind.unshown == _IF_ALL_ARE_LISTED:
        return tracker.journal.settings.keeps_asserted
    return kind.unshown == _ALWAYS


def shown(tracker: Tracker, error: BaseException | None) -> None:
    """The program has printed this error, or is ending with it."""
    for _ in range(10):  # A chain of causes may be a circle.
        if error is None or hasattr(error, _JUDGED):
            return
        # Loaders, pools and Ray quote a worker's traceback. The worker has reported that itself.
        if "Traceback (most recent call last)" not in _text(error) and not was_raised_by_user(error):
            with tracker.lock:
                if _report_shown(tracker, error):
                    return excuse(error)
        error = error.__cause__


def _report_shown(tracker: Tracker, error: BaseException) -> bool:
    kind = _kind_of(error)
    if tracker.unshown and tracker.unshown[:2] == (id(error), _text(error)):
        tracker.report(tracker.unshown[2])
    elif _explained_by_ranks(tracker, error, kind):
        pass
    elif kind:
        tracker.report(_finding(tracker, error, kind, raised_at(error), []))
    else:
        return False
    return True


def excuse(error: BaseException) -> None:
    """Make no finding, or no further one, of this error."""
    vars(error)[_JUDGED] = True


def _text(error: BaseException) -> str:
    """Empty for the types that torch does not raise, whose `__str__` may be anybody's code."""
    return str(error) if isinstance(error, RuntimeError | TypeError | ValueError | AssertionError) else ""


def _kind_of(error: BaseException) -> _Kind | None:
    text = _text(error)
    return next((kind for kind in _KINDS if re.search(kind.pattern, text)), None)


def _explained_by_ranks(tracker: Tracker, error: BaseException, kind: _Kind | None) -> bool:
    if not dist.is_available() or not isinstance(error, dist.DistBackendError):
        return False
    return not (kind and kind.rule == "shared-card") and tracker.groups.explain_failure()


def _finding(
    tracker: Tracker, error: BaseException, kind: _Kind, place: Place, tensors: list[torch.Tensor]
) -> Finding:
    parts: list[tuple[str, Place | None]] = [("raised", place)]
    memories = list(filter(None, map(tracker.memory, tensors)))
    elsewhere: list[Site] = []
    if kind is _FORK:
        parts += [("forked", tracker.forked), ("GPU first used", tracker.started_runtime)]
    elif kind is _UNPICKLING:
        note = tracker.journal.find("pickled from a card")
        elsewhere = [note["site"]] if note else []
    elif kind is _EMPTIED:
        parts += [("memory freed", memory.emptied) for memory in memories if memory.emptied][:1]
    elif memories:
        parts.append(("tensor created", memories[0].created))
    message = _wording.quote(error, kind.pattern)
    return Finding(kind.rule, message, kind.fix, (*sites(*parts), *elsewhere))
