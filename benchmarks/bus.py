"""Counts the copies of one weight sync on the simulator. These are counts, and say nothing about time."""

import ctypes
from typing import Any

import torch
from torch import nn

import devsafe
import devsafe.sim
from benchmarks.record import DATA, save
from benchmarks.weight_contestants import build


def count(source: nn.Module, target: nn.Module) -> dict[str, int]:
    """Copies across the bus, and bytes that are copied from host to host in bulk, after the first sync."""
    moved: list[int] = []
    memmove = ctypes.memmove

    def counting(to: int, start: int, nbytes: int) -> Any:
        moved.append(nbytes)
        return memmove(to, start, nbytes)

    with (
        devsafe.WeightPublisher(source) as publisher,
        devsafe.WeightSubscriber(publisher.name, target) as weights,
    ):
        assert publisher.publish() == weights.pull()
        before, ctypes.memmove = devsafe.sim.stats()[0].copies, counting
        assert publisher.publish() == weights.pull()
        copies, ctypes.memmove = devsafe.sim.stats()[0].copies - before, memmove
        weights.verify()
    return {"bus_copies": copies, "host_to_host_bytes": sum(moved)}


def main() -> None:
    devsafe.sim.install(devices=1)
    small = count(*(build("2,000 small tensors", "cuda") for _ in range(2)))
    large = count(*(nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(2)))
    # The control: the same tensor on the host is copied twice, which shows that the count can see a copy.
    on_host = count(*(nn.Linear(4096, 4096, bias=False, device=torch.device("cpu")) for _ in range(2)))
    assert on_host["host_to_host_bytes"] == 2 * 4096 * 4096 * 4
    for what, found, most in (
        ("bus copies for 2,000 small tensors", small["bus_copies"], 8),
        ("bytes of a 64 MiB GPU tensor copied from host to host", large["host_to_host_bytes"], 0),
    ):
        print(f"{what}: {found}, target at most {most}: {'met' if found <= most else 'MISSED'}")
    rows = [{"model": "2,000 small tensors", **small}, {"model": "one 64 MiB tensor", **large}]
    save(DATA / "benchmarks" / "bus.json", rows, command="python -m benchmarks.bus", simulated=True)


if __name__ == "__main__":
    main()
