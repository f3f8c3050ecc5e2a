"""Copies between the host and a GPU, or between two GPUs."""

import functools

import torch

from devsafe.sim.model.timeline import Stream
from devsafe.sim.runtime.driver import Driver, stream_key, unobserved


def install(driver: Driver) -> None:
    driver.operators.define("transfer(Tensor(a!) self, Tensor source, bool non_blocking) -> Tensor(a!)")
    driver.operators.impl("transfer", functools.partial(_transfer, driver), "CPU")


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with a CPU label."""
    return tensor if tensor.is_cpu else torch.ops.devsafe_sim.host.default(tensor)


def buffer(host: torch.Tensor) -> int:
    return host.untyped_storage()._cdata


def copy_on(
    stream: Stream,
    to: torch.Tensor,
    source: torch.Tensor,
    *,
    tick: int = 0,
    final: bool = False,
    from_host: bool = False,
) -> None:
    """Copy between two host views as a kernel of `stream`, which may race with other streams' kernels.

    `tick` says when a late copy was launched. A `final` copy is seen outside the GPU, so it cannot be redone.
    """
    with unobserved():
        torch.ops.devsafe_sim.copy_on.default(to, source, stream_key(stream), tick, not final, from_host)


def _transfer(driver: Driver, target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    with unobserved(), driver.timeline.lock:
        # Views of our own, since the program may reshape its tensors in place before a copy lands.
        # A wrong shape is reported now, and not then.
        to, origin = on_host(target).detach(), on_host(source).expand(target.shape)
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
        driver.await_copy(target)
        land = functools.partial(copy_on, stream, to, source, tick=driver.timeline.tick(), from_host=True)
        driver.timeline.enqueue(stream, buffer(source), buffer(to), land)
        return
    # The driver has read pageable memory by the time that it returns, blocking or not.
    if lazy:
        driver.timeline.touch(stream, buffer(to))
    else:
        driver.wait_stream(*stream)
    copy_on(stream, to, source, final=not lazy, from_host=True)


def _download(driver: Driver, index: int, to: torch.Tensor, source: torch.Tensor, lazy: bool) -> None:
    stream = driver.stream(index)
    if driver.backend == "mps" and to.data_ptr() % 4 and _is_dense(to):
        raise RuntimeError(
            "destOffset % 4 == 0 INTERNAL ASSERT FAILED. Unaligned blit request. "
            "A download from mps must start at a host address that is a multiple of 4."
        )
    driver.machine.count("downloads", driver.cards[index])
    if not (lazy and _direct(driver, to)):
        driver.wait_stream(*stream)
        copy_on(stream, to, source, final=True)
        return
    # Later kernels run at once and may change the source, so it is read now and handed over late.
    driver.timeline.touch(stream, buffer(source))
    in_flight = torch.empty_like(source)
    copy_on(stream, in_flight, source)
    land = functools.partial(copy_on, stream, to, in_flight, tick=driver.timeline.tick(), final=True)
    driver.timeline.enqueue(stream, buffer(in_flight), buffer(to), land)


def _between_cards(
    driver: Driver, to_index: int, from_index: int, to: torch.Tensor, source: torch.Tensor
) -> None:
    timeline, here, there = driver.timeline, driver.stream(from_index), driver.stream(to_index)
    driver.machine.count("peer_copies", driver.cards[from_index])
    driver.order(here, after=timeline.now(there))
    timeline.touch(here, buffer(source))
    timeline.touch(here, buffer(to))
    copy_on(here, to, source)
    driver.order(there, after=timeline.now(here))


def _direct(driver: Driver, host: torch.Tensor) -> bool:
    """Whether the GPU reaches this memory by itself. Otherwise the host takes part, and so waits."""
    return driver.backend == "mps" or (host.is_pinned() and _is_dense(host))


def _is_dense(host: torch.Tensor) -> bool:
    return torch.ops.aten.is_non_overlapping_and_dense.default(host)
