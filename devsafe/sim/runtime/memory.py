"""The allocator's calls, by index. native/cache.h keeps the books."""

from typing import Any

import torch

from devsafe.sim.runtime.driver import Driver, Figure, Usage


def _numbers(figure: Figure) -> dict[str, int]:
    numbers = {"current": figure.current, "peak": figure.peak, "allocated": figure.allocated}
    return numbers | {"freed": figure.allocated - figure.current}


def _pools(figure: Figure) -> dict[str, dict[str, int]]:
    return {"all": _numbers(figure), "small_pool": _numbers(Figure()), "large_pool": _numbers(figure)}


def _figures(usage: Usage) -> list[Figure]:
    return [usage.bytes, usage.blocks, usage.reserved, usage.segments]


class Memory:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._raw: dict[int, torch.UntypedStorage] = {}  # by address

    def usage(self, index: int) -> Usage:
        if not self._driver.started:
            return Usage()
        return self._driver.usage(self._driver.index(index))

    def stats(self, index: int) -> dict[str, Any]:
        usage = self.usage(index)
        figures = dict.fromkeys(("allocated_bytes", "active_bytes", "requested_bytes"), usage.bytes)
        figures |= dict.fromkeys(("allocation", "active"), usage.blocks)
        figures |= dict.fromkeys(("inactive_split", "inactive_split_bytes"), Figure())
        figures |= {"reserved_bytes": usage.reserved, "segment": usage.segments}
        return {
            **{name: _pools(figure) for name, figure in figures.items()},
            "num_alloc_retries": usage.retries,
            "num_ooms": self._driver.failed_allocations[index],
            "num_sync_all_streams": 0,
            "num_device_alloc": usage.segments.allocated,
            "num_device_free": usage.segments.allocated - usage.segments.current,
            "oversize_allocations": _numbers(Figure()),
            "oversize_segments": _numbers(Figure()),
            "max_split_size": -1,
        }

    def reset_peak(self, index: int) -> None:
        for figure in _figures(self.usage(index)):
            figure.peak = figure.current

    def reset_accumulated(self, index: int) -> None:
        usage = self.usage(index)
        for figure in _figures(usage):
            figure.allocated = figure.current
        usage.retries = self._driver.failed_allocations[index] = 0

    def free_and_total(self, index: int) -> tuple[int, int]:
        driver, index = self._driver, self._driver.index(index)
        driver.make_context(index)
        return driver.spec.memory - driver.machine.used(driver.cards[index]), driver.spec.memory

    def set_fraction(self, fraction: float, index: int) -> None:
        self._driver.usage(self._driver.index(index)).limit = int(fraction * self._driver.spec.memory)

    def fraction(self, index: int) -> float:
        return min(1.0, self._driver.usage(self._driver.index(index)).limit / self._driver.spec.memory)

    def empty_cache(self) -> None:
        if self._driver.started:
            self._driver.native.sim_empty_cache()

    def collect_exports(self) -> None:
        if self._driver.started:
            self._driver.native.sim_collect_parked()

    def allocate(self, nbytes: int, stream: int) -> int:
        storage = torch.UntypedStorage(nbytes, device=self._driver.backend)
        self._raw[storage.data_ptr()] = storage
        return storage.data_ptr()

    def free(self, address: int) -> None:
        if self._raw.pop(address, None) is None and address:
            raise RuntimeError(f"invalid device pointer: {address:#x}")
