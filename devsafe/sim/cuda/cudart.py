"""What `torch.cuda.cudart()` gives: the few calls of the CUDA runtime that torch exposes."""

import ctypes
import enum
import itertools

import torch

from devsafe.sim.runtime.devices import Devices
from devsafe.sim.runtime.memory import Memory
from devsafe.sim.runtime.streams import handle_of

_FIRST_OWN_STREAM = 129  # after those of torch's pools


class Error(enum.IntEnum):
    success = 0
    invalidValue = 1
    memoryAllocation = 2
    notReady = 600
    hostMemoryAlreadyRegistered = 712
    hostMemoryNotRegistered = 713

    @classmethod
    def _missing_(cls, value: object) -> "Error":
        """The runtime has many more codes, and torch.cuda.CudaError accepts any."""
        assert isinstance(value, int)
        error = int.__new__(cls, value)
        error._name_, error._value_ = "???", value
        return error


_TEXTS = {
    Error.success: "no error",
    Error.invalidValue: "invalid argument",
    Error.memoryAllocation: "out of memory",
    Error.notReady: "device not ready",
    Error.hostMemoryAlreadyRegistered: "part or all of the requested memory range is already mapped",
    Error.hostMemoryNotRegistered: "pointer does not correspond to a registered memory region",
}


class Runtime:
    cudaError = Error

    def __init__(self, devices: Devices, memory: Memory) -> None:
        self._driver = devices.driver
        self._registered: dict[int, int] = {}  # the size at each address
        self._stream_ids = itertools.count(_FIRST_OWN_STREAM)
        self.cudaMemGetInfo = memory.free_and_total

    def cudaGetErrorString(self, error: Error) -> str:
        return _TEXTS.get(error, "unrecognized error code")

    def cudaHostRegister(self, address: int, nbytes: int, flags: int) -> Error:
        self._driver.make_context(self._driver.index())
        if not address or not nbytes:
            return Error.invalidValue
        for start, size in list(self._registered.items()):
            if start < address + nbytes and address < start + size:
                return Error.hostMemoryAlreadyRegistered
        torch.empty(1, device="cpu", pin_memory=True)  # until then torch takes nothing for pinned
        if not self._driver.native.sim_pin(address, nbytes):
            return Error.memoryAllocation
        self._registered[address] = nbytes
        return Error.success

    def cudaHostUnregister(self, address: int) -> Error:
        if self._registered.pop(address, None) is None:
            return Error.hostMemoryNotRegistered
        self._driver.native.sim_pin(address, 0)
        return Error.success

    def cudaStreamCreate(self, address: int) -> Error:
        pooled = torch.Stream("cuda")  # tells the driver that work may overlap from now on
        key = next(self._stream_ids), pooled.device_index, pooled.device_type
        ctypes.c_void_p.from_address(address).value = handle_of(key)
        return Error.success

    def cudaStreamDestroy(self, handle: int) -> Error:
        return Error.success

    def cudaProfilerStart(self) -> Error:
        return Error.success

    cudaProfilerStop = cudaProfilerStart
