"""NVIDIA's management library, for whoever loads it with ctypes: pynvml, the copies of it, and torch.

It numbers the physical GPUs and ignores CUDA_VISIBLE_DEVICES, as the real one does. Its sensors read as an idle
GPU's. Any other function answers NVML_ERROR_NOT_SUPPORTED.
"""

import ctypes
import fcntl
import functools
import inspect
import os
import struct
from collections.abc import Callable
from typing import Any

from devsafe.sim.model.identity import CUDA_VERSION, DRIVER_VERSION, Properties
from devsafe.sim.model.machine import SLOTS, Machine

SUCCESS, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE = 0, 2, 3, 6, 7
_NO_INSTANCE = 0xFFFFFFFF

# Functions of a GPU that give a number which never changes.
_CONSTANTS = {
    "nvmlDeviceGetArchitecture": 7,  # Ampere
    "nvmlDeviceGetComputeMode": 0,  # shared between processes
    "nvmlDeviceGetMaxMigDeviceCount": 0,
    "nvmlDeviceGetMemoryBusWidth": Properties.memory_bus_width,
    "nvmlDeviceGetPerformanceState": 0,
    "nvmlDeviceGetPowerUsage": 50_000,  # mW
    "nvmlDeviceGetPowerManagementLimit": 400_000,
    "nvmlDeviceGetEnforcedPowerLimit": 400_000,
}


class _Failure(Exception):
    """Carries a return code."""


def install(machine: Machine) -> None:
    """Calling again changes the machine."""
    first = not hasattr(_Library, "functions")
    _Library.functions = _Functions(machine)
    if not first:
        return
    load = ctypes.CDLL.__init__

    @functools.wraps(load)
    def load_ours(library: ctypes.CDLL, name: Any, *args: Any, **kwargs: Any) -> None:
        if name and os.path.basename(os.fsdecode(name)).startswith("libnvidia-ml.so"):
            load(library, None)
            library.__class__ = _Library
        else:
            load(library, name, *args, **kwargs)

    ctypes.CDLL.__init__ = load_ours  # type: ignore[method-assign, assignment]


class _Library(ctypes.CDLL):
    functions: "_Functions"

    def __getitem__(self, name: str) -> Any:
        if not name.startswith("nvml"):
            raise AttributeError(name)
        return self._FuncPtr(ctypes.cast(_callback(name), ctypes.c_void_p).value)  # type: ignore[arg-type]


@functools.cache  # which also keeps each callback alive
def _callback(name: str) -> Any:
    """A C function that calls the method of that name. Every argument, number or pointer, comes as an int."""

    def call(*arguments: int) -> int:
        try:
            return _Library.functions.find(name)(*arguments) or SUCCESS
        except _Failure as failure:
            return failure.args[0]

    count = len(inspect.signature(_Library.functions.find(name)).parameters)
    return ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * count)(call)


def _write(address: int, layout: str, *values: object) -> None:
    if not address:
        raise _Failure(INVALID_ARGUMENT)
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


def _write_text(address: int, size: int, text: str) -> None:
    if len(text) >= size:
        raise _Failure(INSUFFICIENT_SIZE)
    _write(address, f"{len(text) + 1}s", text.encode())


class _Functions:
    """As in nvml.h. A GPU's handle is its number plus one, and `out` is where the answer goes."""

    _ERROR_TEXT = ctypes.create_string_buffer(b"Error in the simulated NVML")

    def __init__(self, machine: Machine) -> None:
        self.machine, self.spec = machine, machine.spec

    def find(self, name: str) -> Callable[..., int | None]:
        if name in _CONSTANTS:
            return functools.partial(self._constant, _CONSTANTS[name])
        return getattr(self, name, lambda: NOT_SUPPORTED)

    def _card(self, handle: int) -> int:
        if not 1 <= handle <= self.spec.devices:
            raise _Failure(INVALID_ARGUMENT)
        return handle - 1

    def _properties(self, handle: int) -> Properties:
        return Properties.of(self.spec, self._card(handle))

    def _constant(self, value: int, handle: int, out: int) -> None:
        self._card(handle)
        _write(out, "I", value)

    def nvmlInit(self) -> int:
        return SUCCESS

    nvmlInit_v2 = nvmlInitWithFlags = nvmlShutdown = nvmlInit
    nvmlDeviceSetCpuAffinity = nvmlInit  # every core is as near to a GPU as any other

    def nvmlErrorString(self) -> int:
        return ctypes.addressof(self._ERROR_TEXT)

    def nvmlSystemGetDriverVersion(self, out: int, size: int) -> None:
        _write_text(out, size, DRIVER_VERSION)

    def nvmlSystemGetNVMLVersion(self, out: int, size: int) -> None:
        _write_text(out, size, f"{CUDA_VERSION[0]}.{DRIVER_VERSION}")

    def nvmlSystemGetCudaDriverVersion(self, out: int) -> None:
        _write(out, "i", CUDA_VERSION[0] * 1000 + CUDA_VERSION[1] * 10)

    nvmlSystemGetCudaDriverVersion_v2 = nvmlSystemGetCudaDriverVersion

    def nvmlDeviceGetCount(self, out: int) -> None:
        _write(out, "I", self.spec.devices)

    nvmlDeviceGetCount_v2 = nvmlDeviceGetCount

    def nvmlDeviceGetHandleByIndex(self, card: int, out: int) -> None:
        self._card(card + 1)
        _write(out, "P", card + 1)

    nvmlDeviceGetHandleByIndex_v2 = nvmlDeviceGetHandleByIndex

    def nvmlDeviceGetHandleByUUID(self, text: int, out: int) -> None:
        self._look_up(text, out, lambda card: f"GPU-{self.spec.uuid(card)}")

    def nvmlDeviceGetHandleByPciBusId_v2(self, text: int, out: int) -> None:
        self._look_up(text, out, lambda card: f"00000000:{card:02X}:00.0")

    def _look_up(self, text: int, out: int, name_of: Callable[[int], str]) -> None:
        wanted = ctypes.string_at(text).decode(errors="replace").lower().lstrip("0")
        for card in range(self.spec.devices):
            if name_of(card).lower().lstrip("0") == wanted:
                return _write(out, "P", card + 1)
        raise _Failure(NOT_FOUND)

    def nvmlDeviceGetIndex(self, handle: int, out: int) -> None:
        _write(out, "I", self._card(handle))

    nvmlDeviceGetMinorNumber = nvmlDeviceGetIndex

    def nvmlDeviceGetName(self, handle: int, out: int, size: int) -> None:
        _write_text(out, size, self._properties(handle).name)

    def nvmlDeviceGetUUID(self, handle: int, out: int, size: int) -> None:
        _write_text(out, size, f"GPU-{self._properties(handle).uuid}")

    def nvmlDeviceGetPciInfo_v3(self, handle: int, out: int) -> None:
        bus = self._properties(handle).pci_bus_id
        address = f"0000:{bus:02X}:00.0".encode()
        _write(out, "16s5I32s", address, 0, bus, 0, 0, 0, b"0000" + address)

    def nvmlDeviceGetCudaComputeCapability(self, handle: int, major: int, minor: int) -> None:
        self._constant(Properties.major, handle, major)
        self._constant(Properties.minor, handle, minor)

    def nvmlDeviceGetMigMode(self, handle: int, current: int, pending: int) -> None:
        self._constant(0, handle, current)
        self._constant(0, handle, pending)

    def nvmlDeviceGetP2PStatus(self, handle: int, peer: int, capability: int, out: int) -> None:
        supported = self.spec.peer_access and self._card(handle) != self._card(peer)
        _write(out, "I", 0 if supported else 5)

    def nvmlDeviceGetCpuAffinity(self, handle: int, words: int, out: int) -> None:
        self._card(handle)
        mask = sum(1 << core for core in os.sched_getaffinity(0))
        _write(out, f"{words}Q", *(mask >> 64 * word & 2**64 - 1 for word in range(words)))

    def nvmlDeviceGetMemoryInfo(self, handle: int, out: int) -> None:
        used = self.machine.used(self._card(handle))
        _write(out, "3Q", self.spec.memory, self.spec.memory - used, used)

    def nvmlDeviceGetMemoryInfo_v2(self, handle: int, out: int) -> None:
        used = self.machine.used(self._card(handle))
        _write(out + 8, "4Q", self.spec.memory, 0, self.spec.memory - used, used)  # after the version

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle: int, count: int, out: int) -> None:
        held = _bytes_by_process(self.machine, self._card(handle))
        room = ctypes.c_uint.from_address(count).value
        _write(count, "I", len(held))
        if len(held) > room:
            raise _Failure(INSUFFICIENT_SIZE)
        for position, (pid, nbytes) in enumerate(held.items()):
            _write(out + position * struct.calcsize("IQII"), "IQII", pid, nbytes, _NO_INSTANCE, _NO_INSTANCE)

    nvmlDeviceGetComputeRunningProcesses_v2 = nvmlDeviceGetComputeRunningProcesses_v3

    def nvmlDeviceGetGraphicsRunningProcesses_v3(self, handle: int, count: int) -> None:
        self._constant(0, handle, count)

    nvmlDeviceGetGraphicsRunningProcesses_v2 = nvmlDeviceGetGraphicsRunningProcesses_v3

    def nvmlDeviceGetUtilizationRates(self, handle: int, out: int) -> None:
        self._card(handle)
        _write(out, "2I", 0, 0)

    def nvmlDeviceGetTemperature(self, handle: int, sensor: int, out: int) -> None:
        self._constant(30, handle, out)

    def nvmlDeviceGetClockInfo(self, handle: int, clock: int, out: int) -> None:
        of_memory = clock == 2
        self._constant(
            (Properties.memory_clock_rate if of_memory else Properties.clock_rate) // 1000, handle, out
        )

    nvmlDeviceGetMaxClockInfo = nvmlDeviceGetClockInfo


def _bytes_by_process(machine: Machine, card: int) -> dict[int, int]:
    """The owner of a slot is the process that holds its lock."""
    flock, held = struct.Struct("hhqqi4x"), {}
    for slot in range(SLOTS):
        if nbytes := machine.tables["held"][card * SLOTS + slot]:
            answer = fcntl.fcntl(
                machine.fd, fcntl.F_GETLK, flock.pack(fcntl.F_WRLCK, os.SEEK_SET, slot, 1, 0)
            )
            state, *_, pid = flock.unpack(answer)
            if state != fcntl.F_UNLCK:
                held[pid] = nbytes
            elif slot == machine.slot:  # a process does not see its own locks
                held[os.getpid()] = nbytes
    return held
