"""The memory functions of `torch.cuda` and its kin. Nothing is cached, so reserved equals allocated."""

from typing import Any

from devsafe.sim.device_api import Device
from devsafe.sim.driver import Driver, Usage, size_text

_COUNTS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")


def _figures(current: int = 0, peak: int = 0, allocated: int = 0) -> dict[str, dict[str, int]]:
    figures = {"current": current, "peak": peak, "allocated": allocated, "freed": allocated - current}
    return {"all": figures, "small_pool": dict.fromkeys(figures, 0), "large_pool": figures}


class Memory:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def _usage(self, device: Device) -> Usage:
        if not self._driver.started:
            return Usage()
        self._driver.reclaim()
        return self._driver.usage(self._driver.index(device))

    def memory_allocated(self, device: Device = None) -> int:
        return self._usage(device).bytes

    def max_memory_allocated(self, device: Device = None) -> int:
        return self._usage(device).peak

    def reset_peak_memory_stats(self, device: Device = None) -> None:
        usage = self._usage(device)
        usage.peak = usage.bytes

    def reset_accumulated_memory_stats(self, device: Device = None) -> None:
        usage = self._usage(device)
        usage.allocated_bytes, usage.allocated_blocks = usage.bytes, usage.blocks

    memory_reserved = memory_cached = memory_allocated
    max_memory_reserved = max_memory_cached = max_memory_allocated
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def memory_stats_as_nested_dict(self, device: Device = None) -> dict[str, Any]:
        usage = self._usage(device)
        sizes = _figures(usage.bytes, usage.peak, usage.allocated_bytes)
        counts = _figures(usage.blocks, usage.blocks, usage.allocated_blocks)
        return {
            **dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"), sizes),
            **dict.fromkeys(("allocation", "segment", "active"), counts),
            **dict.fromkeys(("inactive_split", "inactive_split_bytes"), _figures()),
            **dict.fromkeys(_COUNTS, 0),
        }

    def memory_stats(self, device: Device = None) -> dict[str, int]:
        flat = dict.fromkeys(_COUNTS, 0)
        for name, pools in self.memory_stats_as_nested_dict(device).items():
            for pool, figures in pools.items() if name not in _COUNTS else ():
                flat |= {f"{name}.{pool}.{figure}": value for figure, value in figures.items()}
        return dict(sorted(flat.items()))

    def memory_summary(self, device: Device = None, abbreviated: bool = False) -> str:
        usage = self._usage(device)
        return f"Simulated card: {size_text(usage.bytes)} allocated, {size_text(usage.peak)} at peak\n"

    def mem_get_info(self, device: Device = None) -> tuple[int, int]:
        driver, index = self._driver, self._driver.index(device)
        driver.reclaim()
        return driver.spec.memory - driver.machine.used(driver.cards[index]), driver.spec.memory

    def set_per_process_memory_fraction(self, fraction: float, device: Device = None) -> None:
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self._driver.usage(self._driver.index(device)).limit = int(fraction * self._driver.spec.memory)

    def get_per_process_memory_fraction(self, device: Device = None) -> float:
        return min(1.0, self._driver.usage(self._driver.index(device)).limit / self._driver.spec.memory)

    def get_allocator_backend(self) -> str:
        return "native"

    def empty_cache(self) -> None:
        self._driver.reclaim()

    ipc_collect = empty_cache
