"""Finds out whether device handles work here, by a real transfer between two throwaway processes.

Nothing less is proof. Where IPC is broken, the export can succeed and the import be refused, or both can
succeed and give zeros, and the attempt can damage the exporter's other tensors.
"""

import contextlib
import hashlib
import json
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from devsafe._core import _torch_private
from devsafe._core._backend import DeviceLike, existing
from devsafe._ipc import TRIAL_VARIABLE, _system
from devsafe._ipc._cards import SendersCard

_FORMAT = 1
_TIMEOUT_SECONDS = 180
_SIZE = 4096
_ALLOCATOR_VARIABLES = ("_ALLOC_CONF", "_MEMORY_CACHING")


class IpcVerdict(NamedTuple):
    works: bool
    reason: str
    conclusive: bool = True  # False if the trial could not be carried out


_verdicts: dict[str, IpcVerdict] = {}
_lock = threading.Lock()


def probe_ipc(device: DeviceLike, *, fresh: bool = False) -> IpcVerdict:
    """Whether another process can open handles to `device`, and why. `fresh` ignores a remembered answer."""
    card = SendersCard.of(existing(device))
    if not _torch_private.has_handles(card.device.type):
        return IpcVerdict(False, f"torch has no device handles for {card.device.type}")
    if card.uuid is None:
        return IpcVerdict(
            False, f"{card.device} reports no UUID, so a receiver could not tell which card it is"
        )
    key = hashlib.sha256(json.dumps(_circumstances(card)).encode()).hexdigest()[:32]
    with _lock:
        if fresh:
            _verdicts[key] = _probe(card, key)
        elif key not in _verdicts:
            _verdicts[key] = _recall(key) or _probe(card, key)
        return _verdicts[key]


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


_system.after_fork(_after_fork)


def allocator_settings() -> dict[str, str]:
    settings = {name: value for name, value in os.environ.items() if name.endswith(_ALLOCATOR_VARIABLES)}
    # Frameworks switch expandable segments on and off while they run.
    if in_force := _torch_private.allocator_settings():
        settings["PYTORCH_ALLOC_CONF"] = settings["PYTORCH_CUDA_ALLOC_CONF"] = in_force
    return dict(sorted(settings.items()))


def _circumstances(card: SendersCard) -> list[Any]:
    """What can change the answer. A new driver comes with a reboot, a container with namespaces."""
    found = [_FORMAT, card.uuid, torch.__version__, allocator_settings(), platform.node(), platform.release()]
    for path in (
        "/proc/sys/kernel/random/boot_id",
        "/proc/sys/kernel/yama/ptrace_scope",
        "/proc/self/status",
    ):
        with contextlib.suppress(OSError):
            lines = Path(path).read_text().splitlines()
            found += [
                line for line in lines if len(lines) == 1 or line.startswith(("Uid", "CapEff", "Seccomp"))
            ]
    for namespace in ("ipc", "mnt", "pid", "user"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/self/ns/{namespace}"))
    return found


def _path(key: str) -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "devsafe", f"ipc-{key}.json"
    )


def _recall(key: str) -> IpcVerdict | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_path(key).read_text())
        if record["format"] == _FORMAT:
            return IpcVerdict(record["works"] is True, str(record["reason"]))
    return None


def _remember(key: str, verdict: IpcVerdict) -> None:
    with contextlib.suppress(OSError):  # With a read-only home, each process probes for itself.
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        draft = _path(key).with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"format": _FORMAT, "works": verdict.works, "reason": verdict.reason}))
        draft.replace(_path(key))


class _NoAnswer(Exception):
    """The probe could not be carried out, which says nothing about IPC."""


def _probe(card: SendersCard, key: str) -> IpcVerdict:
    try:
        with contextlib.ExitStack() as stack:
            exporter, importer = (_Child(stack, role) for role in ("exporter", "importer"))
            failure = _converse(exporter, importer, card)
    except (_NoAnswer, OSError) as error:
        return IpcVerdict(False, f"the probe could not run: {error}", conclusive=False)
    settings = " ".join(f"{name}={value}" for name, value in allocator_settings().items())
    if failure and settings:
        failure += f" (with {settings})"
    verdict = IpcVerdict(not failure, failure or "a tensor crossed between two processes intact")
    _remember(key, verdict)
    return verdict


def _converse(exporter: "_Child", importer: "_Child", card: SendersCard) -> str:
    """What went wrong, or nothing."""
    for child in (exporter, importer):
        succeeded, answer = child.ask(_prepare, card)
        if not succeeded:
            raise _NoAnswer(answer)
    succeeded, handle = exporter.ask(_export)
    if not succeeded:
        return f"exporting a handle failed: {handle}"
    succeeded, arrived = importer.ask(_import, handle)
    if not succeeded:
        return f"opening a handle in another process failed: {arrived}"
    if exporter.ask(_is_intact) != (True, True):
        return "exporting a handle damaged the exporter's tensors"
    if not arrived:
        return "a tensor that was sent by handle arrived with wrong values"
    return ""


class _Child:
    """A throwaway interpreter that runs the steps at the end of this file."""

    def __init__(self, stack: contextlib.ExitStack, role: str) -> None:
        self._role = role
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # Replies get a descriptor of their own, because imports may print.
        program = (
            "import os, sys; replies = os.fdopen(os.dup(1), 'wb'); os.dup2(2, 1); "
            f"sys.path[:] = {[str(path) for path in sys.path]!r}; "
            f"from {__name__} import _serve; _serve(replies)"
        )
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **allocator_settings(), TRIAL_VARIABLE: "1"},
        )
        timer = threading.Timer(_TIMEOUT_SECONDS, self._process.kill)
        timer.start()
        stack.callback(timer.cancel)
        stack.callback(self._process.communicate)

    def ask(self, step: Callable[..., Any], *arguments: Any) -> tuple[bool, Any]:
        try:
            pickle.dump((step, arguments), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise _NoAnswer(f"its {self._role} ended with status {status}. {last}".strip()) from None


def _serve(replies: Any) -> None:
    state: list[torch.Tensor] = []
    with contextlib.suppress(EOFError):
        while True:
            step, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = True, step(state, *arguments)
            except (RuntimeError, AssertionError) as error:
                reply = False, str(error).strip().partition("\n")[0]
            pickle.dump(reply, replies)
            replies.flush()


def _pattern() -> torch.Tensor:
    return (torch.arange(_SIZE) % 255 + 1).to(torch.uint8)


def _prepare(state: list[torch.Tensor], card: SendersCard) -> None:
    device = card.find()
    if device is None:
        raise RuntimeError(card.why_not_found())
    # The neighbours share an allocator segment with the tensor in the middle.
    state += [_pattern().to(device) for _ in range(3)]


def _export(state: list[torch.Tensor]) -> Any:
    return _torch_private.export_handle(state[1])


def _import(state: list[torch.Tensor], handle: Any) -> bool:
    return torch.equal(_torch_private.open_handle(handle, state[0].device).cpu(), _pattern())


def _is_intact(state: list[torch.Tensor]) -> bool:
    return all(torch.equal(tensor.cpu(), _pattern()) for tensor in state)
