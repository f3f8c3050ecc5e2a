"""Copies between the host and a card, or between two cards."""

import functools

import torch

from devsafe.sim.driver import Driver, unobserved


def install(driver: Driver) -> None:
    driver.operators.define("transfer(Tensor(a!) self, Tensor source, bool non_blocking) -> Tensor(a!)")
    driver.operators.impl("transfer", functools.partial(_transfer, driver), "CPU")


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with a CPU label."""
    return tensor if tensor.is_cpu else torch.ops.devsafe_sim.host.default(tensor)


def buffer(host: torch.Tensor) -> int:
    return host.untyped_storage()._cdata


def _transfer(driver: Driver, target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    with unobserved(), driver.timeline.lock:
        if target.is_mps and target.dtype == torch.float64:
            raise TypeError("MPS tensors cannot be float64. Use float32 instead.")
        # A wrong shape is reported now, not when the copy lands.
        to, origin = on_host(target), on_host(source).expand(target.shape)
        if not target.numel():
            return target
        if source.is_cpu:
            _upload(driver, target, to, origin, non_blocking)
        elif target.is_cpu:
            _download(driver, source.device.index, to, origin, non_blocking)
        else:
            _between_cards(driver, target.device.index, source.device.index, to, origin)
    return target


def _upload(driver: Driver, target: torch.Tensor, to: torch.Tensor, source: torch.Tensor, lazy: bool) -> None:
    stream = driver.stream(target.device.index)
    driver.machine.count("uploads", driver.cards[stream[0]])
    if lazy and _direct(driver, source):
        driver.native.sim_await_upload(target.untyped_storage()._cdata)
        _enqueue(driver, stream, to, source)
        return
    # The driver has read pageable memory by the time that it returns, blocking or not.
    if lazy:
        driver.timeline.touch(stream, buffer(to))
    else:
        driver.wait_stream(*stream)
    to.copy_(source)


def _download(driver: Driver, index: int, to: torch.Tensor, source: torch.Tensor, lazy: bool) -> None:
    stream = driver.stream(index)
    driver.machine.count("downloads", driver.cards[index])
    if lazy and _direct(driver, to):
        driver.timeline.touch(stream, buffer(source))
        _enqueue(driver, stream, to, source.clone())  # later kernels run at once, and may change the source
    else:
        driver.wait_stream(*stream)
        to.copy_(source)


def _between_cards(
    driver: Driver, to_index: int, from_index: int, to: torch.Tensor, source: torch.Tensor
) -> None:
    timeline, here, there = driver.timeline, driver.stream(from_index), driver.stream(to_index)
    driver.machine.count("peer_copies", driver.cards[from_index])
    timeline.follow(here, timeline.now(there))
    timeline.touch(here, buffer(source))
    timeline.touch(here, buffer(to))
    to.copy_(source)
    timeline.follow(there, timeline.now(here))


def _direct(driver: Driver, host: torch.Tensor) -> bool:
    """Whether the card reaches this memory by itself. Otherwise the host takes part, and so waits."""
    if driver.backend == "mps":
        return True
    return host.is_pinned() and torch.ops.aten.is_non_overlapping_and_dense.default(host)


def _enqueue(driver: Driver, stream: tuple[int, int], to: torch.Tensor, source: torch.Tensor) -> None:
    # New views, because the program may reshape its own tensors in place meanwhile.
    to, source = to.detach(), source.detach()

    def land() -> None:
        with unobserved():
            to.copy_(source)

    driver.timeline.enqueue(stream, buffer(source), buffer(to), land)
