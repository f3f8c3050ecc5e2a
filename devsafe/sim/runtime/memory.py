"""The allocator's calls, by index. Nothing is cached, so reserved equals allocated."""

from typing import Any

import torch

from devsafe.sim.runtime.driver import Driver, Usage

_COUNTS = ("num_alloc_retries", "num_sync_all_streams", "num_device_alloc", "num_device_free")


def _figures(current: int = 0, peak: int = 0, allocated: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": allocated, "freed": allocated - current}


def _pools(figures: dict[str, int]) -> dict[str, dict[str, int]]:
    return {"all": dict(figures), "small_pool": _figures(), "large_pool": dict(figures)}


class Memory:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._raw: dict[int, torch.UntypedStorage] = {}  # by address

    def usage(self, index: int) -> Usage:
        if not self._driver.started:
            return Usage()
        self._driver.reclaim()
        return self._driver.usage(self._driver.index(index))

    def stats(self, index: int) -> dict[str, Any]:
        usage = self.usage(index)
        stats: dict[str, Any] = dict.fromkeys(_COUNTS, 0)
        stats["num_ooms"] = self._driver.failed_allocations[index]
        for name in ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"):
            stats[name] = _pools(_figures(usage.bytes, usage.peak, usage.allocated_bytes))
        for name in ("allocation", "segment", "active"):
            stats[name] = _pools(_figures(usage.blocks, usage.peak_blocks, usage.allocated_blocks))
        for name in ("inactive_split", "inactive_split_bytes"):
            stats[name] = _pools(_figures())
        stats.update(oversize_allocations=_figures(), oversize_segments=_figures(), max_split_size=-1)
        return stats

    def reset_peak(self, index: int) -> None:
        usage = self.usage(index)
        usage.peak, usage.peak_blocks = usage.bytes, usage.blocks

    def reset_accumulated(self, index: int) -> None:
        usage = self.usage(index)
        usage.allocated_bytes, usage.allocated_blocks = usage.bytes, usage.blocks
        self._driver.failed_allocations[index] = 0

    def free_and_total(self, index: int) -> tuple[int, int]:
        driver, index = self._driver, self._driver.index(index)
        driver.make_context(index)
        driver.reclaim()
        return driver.spec.memory - driver.machine.used(driver.cards[index]), driver.spec.memory

    def set_fraction(self, fraction: float, index: int) -> None:
        self._driver.usage(self._driver.index(index)).limit = int(fraction * self._driver.spec.memory)

    def fraction(self, index: int) -> float:
        return min(1.0, self._driver.usage(self._driver.index(index)).limit / self._driver.spec.memory)

    def collect(self) -> None:
        self._driver.reclaim()

    def allocate(self, nbytes: int, stream: int) -> int:
        storage = torch.UntypedStorage(nbytes, device=self._driver.backend)
        self._raw[storage.data_ptr()] = storage
        return storage.data_ptr()

    def free(self, address: int) -> None:
        if self._raw.pop(address, None) is None and address:
            raise RuntimeError(f"invalid device pointer: {address:#x}")
