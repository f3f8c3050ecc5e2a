"""One process's driver: it loads the native code and answers its questions."""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devsafe.sim import build
from devsafe.sim.machine import Machine
from devsafe.sim.masks import visible_cards
from devsafe.sim.timeline import Clock, Stream, Timeline


class Usage(ctypes.Structure):
    """What this process holds on one card."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("bytes", "peak", "blocks", "allocated_bytes", "allocated_blocks", "limit")
    )


_INT, _LONG, _POINTER = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p
_SIGNATURES = {
    "sim_install": (ctypes.c_char_p, ctypes.c_char_p),
    "sim_start": (None, _INT, _POINTER, _INT, _INT, _POINTER, _POINTER, _LONG),
    "sim_set_generator": (None, _INT, _POINTER),
    "sim_device": (_INT,),
    "sim_set_device": (None, _INT),
    "sim_stream": (_LONG, _INT),
    "sim_set_stream": (None, _INT, _LONG),
    "sim_usage": (ctypes.POINTER(Usage), _INT),
    "sim_pin": (None, _POINTER, _LONG),
    "sim_zero_segment": (None, _POINTER),
    "sim_card": (_LONG, _POINTER),
    "sim_export_offset": (_LONG, _POINTER),
    "sim_await_upload": (None, _POINTER),
}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the simulator's own tensor work from autograd and from the program's modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


def size_text(nbytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.2f} {unit}"
    return f"{nbytes} bytes"


class Driver:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.spec, self.backend = machine, machine.spec, machine.spec.backend
        self.timeline = Timeline(self.spec.late, self.spec.seed)
        self.cards: list[int] = []  # fixed when the runtime starts
        self.reclaim: Callable[[], None] = lambda: None  # frees exports that no receiver holds any more
        self.module: Any = None  # torch.cuda or its kin, once it is in place
        self._events: dict[int, tuple[int, Clock, int]] = {}
        self._started_in: int | None = None
        self._starting = threading.Lock()

        self.native = ctypes.CDLL(str(build.library()))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.native, name)
            function.restype, function.argtypes = result, arguments
        self.operators = torch.library.Library("devsafe_sim", "FRAGMENT")
        self.operators.define("ask(str question, int[] numbers) -> int")
        self.operators.impl(
            "ask", lambda question, numbers: int(getattr(self, question)(*numbers) or 0), "CPU"
        )
        if self.backend == "npu":
            torch.utils.rename_privateuse1_backend("npu")
        if error := self.native.sim_install(self.backend.encode()):
            raise RuntimeError(f"The simulator does not fit torch {torch.__version__}: {error.decode()}")

    # The runtime

    @property
    def started(self) -> bool:
        return self._started_in == os.getpid()

    @property
    def forked(self) -> bool:
        return self._started_in not in (None, os.getpid())

    def count(self) -> int:
        return len(self.cards or visible_cards(self.spec, os.environ))

    def start(self) -> None:
        """Read the visibility mask, once. Later changes to it have no effect, as on hardware."""
        name = self.backend.upper()
        if self.forked:
            raise RuntimeError(
                f"Cannot re-initialize {name} in forked subprocess. "
                f"To use {name} with multiprocessing, you must use the 'spawn' start method"
            )
        with self._starting:
            if self.started:
                return
            cards = visible_cards(self.spec, os.environ)
            if not cards:
                raise RuntimeError(f"No {name} GPUs are available")
            machine = self.machine
            held, peaks = (
                ctypes.byref(_LONG.from_buffer(t)) for t in (machine.tables["held"], machine.peaks)
            )
            order = (_LONG * len(cards))(*cards)
            self.native.sim_start(
                len(cards), order, machine.fd, machine.claim_slot(), held, peaks, self.spec.memory
            )
            self.cards, self._started_in = cards, os.getpid()
            self.module._initialized = (
                True  # activation checkpointing saves the RNG state only if this is set
            )

    def index(self, device: torch.device | str | int | None = None) -> int:
        """The checked index of `device`, or of the current one. Starts the runtime."""
        self.start()
        if isinstance(device, str | torch.device):
            device = torch.device(device)
            if device.type != self.backend:
                raise ValueError(f"Expected a {self.backend} device, but got: {device}")
            device = device.index
        if device is None or device < 0:
            return self.native.sim_device()
        if device >= len(self.cards):
            self.refuse_index(device)
        return device

    def error(self, message: str) -> RuntimeError:
        return torch.AcceleratorError(f"{self.backend.upper()} error: {message}")

    def refuse_index(self, index: int) -> None:
        raise self.error(
            f"invalid device ordinal\nDevice {index} was asked for, and {self.count()} are visible."
        )

    # Memory

    def usage(self, index: int) -> Usage:
        return self.native.sim_usage(index).contents

    def out_of_memory(self, index: int, nbytes: int, attempt: int) -> None:
        if attempt == 0:
            return self.reclaim()
        free = self.spec.memory - self.machine.used(self.cards[index])
        raise torch.OutOfMemoryError(
            f"{self.backend.upper()} out of memory. Tried to allocate {size_text(nbytes)}. "
            f"{'NPU' if self.backend == 'npu' else 'GPU'} {index} has a total capacity of "
            f"{size_text(self.spec.memory)} of which {size_text(max(free, 0))} is free. "
            f"This process has {size_text(self.usage(index).bytes)} in use. (The card is simulated.)"
        )

    # Streams and events

    def stream(self, index: int) -> Stream:
        return index, self.native.sim_stream(index)

    def _wait(self, index: int, clock: Clock) -> None:
        self.machine.count("waits", self.cards[index])
        self.timeline.wait(clock)

    def wait_device(self, index: int) -> None:
        self._wait(index, self.timeline.device_now(index))

    def wait_stream(self, index: int, stream: int) -> None:
        self._wait(index, self.timeline.now((index, stream)))

    def wait_event(self, event: int) -> None:
        self._wait(*self._events[event][:2])

    def query_stream(self, index: int, stream: int) -> bool:
        return self.timeline.poll(self.timeline.now((index, stream)))

    def query_event(self, event: int) -> bool:
        return self.timeline.poll(self._events[event][1])

    def record(self, event: int, index: int, stream: int) -> None:
        self._events[event] = index, self.timeline.now((index, stream)), time.perf_counter_ns()

    def follow(self, event: int, index: int, stream: int) -> None:
        self.timeline.follow((index, stream), self._events[event][1])

    def nanoseconds_between(self, first: int, second: int) -> int:
        return self._events[second][2] - self._events[first][2]

    def touch(self, buffer: int, index: int, stream: int) -> bool:
        return self.timeline.touch((index, stream), buffer)
