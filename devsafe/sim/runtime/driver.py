"""One process's driver: it loads the native code and answers its questions."""

import collections
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devsafe.sim import build
from devsafe.sim.model.machine import Machine
from devsafe.sim.model.masks import visible_cards
from devsafe.sim.model.timeline import Clock, Stream, Timeline
from devsafe.sim.runtime.device_checks import checked_operators


class Figure(ctypes.Structure):
    """An amount now, at its peak, and summed over all that was ever added."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("current", "peak", "allocated"))


class Usage(ctypes.Structure):
    """What this process holds on one GPU."""

    _fields_ = (
        *((name, Figure) for name in ("bytes", "blocks", "reserved", "segments")),
        *((name, ctypes.c_int64) for name in ("limit", "contexts", "retries")),
    )


_INT, _LONG, _POINTER = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p
_SIGNATURES = {
    "sim_install": (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_double, _LONG, _LONG),
    "sim_start": (None, _INT, _POINTER, _INT, _INT, _POINTER, _POINTER, _LONG),
    "sim_route": (None, ctypes.c_char_p, ctypes.c_char_p),
    "sim_set_generator": (None, _INT, _POINTER),
    "sim_device": (_INT,),
    "sim_set_device": (None, _INT),
    "sim_stream": (_LONG, _INT),
    "sim_set_stream": (None, _INT, _LONG),
    "sim_usage": (ctypes.POINTER(Usage), _INT),
    "sim_pin": (ctypes.c_bool, _POINTER, _LONG),
    "sim_charge": (ctypes.c_bool, _INT, _LONG),
    "sim_zero_segment": (None, _POINTER),
    "sim_card": (_LONG, _POINTER),
    "sim_export_offset": (_LONG, _POINTER),
    "sim_lend": (None, _POINTER, _INT, _LONG),
    "sim_collect_parked": (None,),
    "sim_empty_cache": (None,),
    "sim_begin_capture": (_POINTER, _INT, _LONG),
    "sim_stop_capturing": (None,),
    "sim_take_back": (None, _POINTER),
    "sim_delete_graph": (None, _POINTER),
    "sim_await_copy": (None, _POINTER),
    "sim_tick": (_LONG,),
    "sim_follow": (None, _LONG, _INT, _POINTER),
    "sim_catch_up": (None, _INT, _POINTER),
    "sim_finish": (None, _INT, _POINTER),
    "sim_settle_shared": (None,),
    "sim_sleep": (None, _LONG),
}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the simulator's own tensor work from autograd and from the program's modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


def stream_key(stream: Stream) -> int:
    return stream[0] << 32 | stream[1]


def _packed(clock: Clock) -> tuple[int, Any]:
    numbers = [number for stream, tick in clock.items() for number in (stream_key(stream), tick)]
    return len(numbers), (_LONG * len(numbers))(*numbers)


def size_text(nbytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.2f} {unit}"
    return f"{nbytes} bytes"


class Driver:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.spec, self.backend = machine, machine.spec, machine.spec.backend
        self.cards: list[int] = []  # fixed when the runtime starts
        # Lets other processes see what this one has written to their memory, up to a clock.
        self.reveal: Callable[[Clock], None] = lambda clock: None
        self.module: Any = None  # torch.cuda or its kin, once it is in place
        self.failed_allocations: collections.Counter[int] = collections.Counter()  # by index
        self.shared_events: set[int] = set()  # those that other processes may wait for
        self._events: dict[int, tuple[int, Clock, int]] = {}
        self._started_in: int | None = None
        self._starting = threading.Lock()

        self.native = ctypes.CDLL(str(build.library()))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.native, name)
            function.restype, function.argtypes = result, arguments
        self.timeline = Timeline(self.spec.late, self.spec.seed, self.native.sim_tick)
        self.operators = torch.library.Library("devsafe_sim", "FRAGMENT")
        self.operators.define("ask(str question, int[] numbers) -> int")
        self.operators.impl(
            "ask", lambda question, numbers: int(getattr(self, question)(*numbers) or 0), "CPU"
        )
        if self.backend == "npu":
            torch.utils.rename_privateuse1_backend("npu")
        checked = " ".join(checked_operators() if self.backend == "cuda" else ())
        settings = self.spec.late, self.spec.seed, self.spec.max_pinned
        if error := self.native.sim_install(self.backend.encode(), checked.encode(), *settings):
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

    def has_context(self, index: int) -> bool:
        return self.started and bool(self.usage(index).contexts)

    def make_context(self, index: int) -> None:
        """A process's first real use of a GPU costs memory there, until the process ends."""
        usage = self.usage(self.index(index))
        with self._starting:
            if usage.contexts:
                return
            if not self.native.sim_charge(index, self.spec.context):
                raise self.error(
                    f"out of memory\nGPU {index} has no room for a context. (The GPU is simulated.)"
                )
            usage.contexts = 1
            self.machine.count("contexts", self.cards[index])

    def error(self, message: str) -> RuntimeError:
        return torch.AcceleratorError(f"{self.backend.upper()} error: {message}")

    def refuse_index(self, index: int) -> None:
        raise self.error(
            f"invalid device ordinal\nDevice {index} was asked for, and {self.count()} are visible."
        )

    # Memory

    def usage(self, index: int) -> Usage:
        return self.native.sim_usage(index).contents

    def out_of_memory(self, index: int, nbytes: int) -> None:
        self.failed_allocations[index] += 1
        usage, used = self.usage(index), self.machine.used(self.cards[index])
        own = usage.reserved.current + usage.contexts * self.spec.context
        others = (
            f"Other processes hold {size_text(used - own)}, their caches included. " if used > own else ""
        )
        raise torch.OutOfMemoryError(
            f"{self.backend.upper()} out of memory. Tried to allocate {size_text(nbytes)}. "
            f"{'NPU' if self.backend == 'npu' else 'GPU'} {index} has a total capacity of "
            f"{size_text(self.spec.memory)} of which {size_text(max(self.spec.memory - used, 0))} is free. "
            f"This process has {size_text(usage.reserved.current)} in use. {others}(The GPU is simulated.)"
        )

    def refuse_pinning(self, nbytes: int) -> None:
        raise self.error(
            f"out of memory\nPinning {size_text(nbytes)} more would pass the {size_text(self.spec.max_pinned)} "
            f"that the simulated {self.spec.platform} allows a process. Use pageable memory, or smaller buffers."
        )

    # Streams and events

    def stream(self, index: int) -> Stream:
        return index, self.native.sim_stream(index)

    def _wait(self, index: int, clock: Clock) -> None:
        self.make_context(index)
        self.machine.count("waits", self.cards[index])
        self._finish(clock)

    def _finish(self, clock: Clock) -> None:
        self.native.sim_catch_up(*_packed(clock))
        self.timeline.wait(clock)
        self.native.sim_finish(*_packed(clock))

    def _poll(self, clock: Clock) -> bool:
        if not self.timeline.poll(clock):
            return False
        self._finish(clock)
        return True

    def order(self, stream: Stream, after: Clock) -> None:
        self.timeline.follow(stream, after)
        self.native.sim_follow(stream_key(stream), *_packed(after))

    def sleep(self, index: int) -> None:
        """Keep the current stream busy until the host waits for it."""
        self.make_context(index)
        self.native.sim_sleep(stream_key(self.stream(index)))
        self.timeline.hold(self.stream(index), 0, 0, lambda: None)

    def await_copy(self, tensor: torch.Tensor) -> None:
        """From now on a kernel that uses the tensor's memory asks the timeline first."""
        self.native.sim_await_copy(tensor.untyped_storage()._cdata)

    def wait_device(self, index: int) -> None:
        self._wait(index, self.timeline.device_now(index))

    def finish_device(self, index: int) -> None:
        """As `wait_device`, for the simulator's own ends. The program has not waited, so it is not counted."""
        self._finish(self.timeline.device_now(index))

    def wait_stream(self, index: int, stream: int) -> None:
        self._wait(index, self.timeline.now((index, stream)))

    def wait_event(self, event: int) -> None:
        self._wait(*self._events[event][:2])

    def query_stream(self, index: int, stream: int) -> bool:
        return self._poll(self.timeline.now((index, stream)))

    def query_event(self, event: int) -> bool:
        return self._poll(self._events[event][1])

    def record(self, event: int, index: int, stream: int) -> None:
        self.make_context(index)
        self._events[event] = index, self.timeline.now((index, stream)), time.perf_counter_ns()
        if event in self.shared_events:
            self.finish_event(event)

    def finish_event(self, event: int) -> None:
        """Another process cannot make this one's work land, so a GPU is always quick to reach a shared event."""
        self._finish(self._events[event][1])

    def clear_event(self, event: int) -> None:
        index, _, moment = self._events[event]
        self._events[event] = index, {}, moment

    def follow(self, event: int, index: int, stream: int) -> None:
        self.order((index, stream), after=self._events[event][1])

    def nanoseconds_between(self, first: int, second: int) -> int:
        return self._events[second][2] - self._events[first][2]

    def touch(self, buffer: int, index: int, stream: int) -> bool:
        return self.timeline.touch((index, stream), buffer)
