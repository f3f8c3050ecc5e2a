"""What the launch of a Triton kernel is. Triton is optional, and without it these are not tried."""

from typing import Any

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect, raises
from devsafe._tools.verify.rig import Rig
from devsafe._tools.verify.topics.races import ORDERS

tl: Any = None  # triton.language, which a kernel looks up among its module's names


def _double(source, target):  # type: ignore[no-untyped-def]  # Triton reads annotations as types of its own.
    at = tl.arange(0, 256)
    tl.store(target + at, tl.load(source + at) * 2)


def _compiled(rig: Rig) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """A launcher that has run once, since loading a kernel waits, and a source of ones and a target for it."""
    global tl
    import triton

    tl = triton.language
    launch = triton.jit(_double)[(1,)]
    source, target = torch.ones(256, device=rig.card), torch.zeros(256, device=rig.card)
    launch(source, target)
    target.fill_(0)
    rig.wait()
    return launch, source, target


@check(backends=CUDA_LIKE, package="triton")
def a_launch_refuses_a_host_tensor(rig: Rig) -> None:
    """A Triton kernel refuses a tensor in pageable host memory."""
    launch, source, target = _compiled(rig)
    with raises(ValueError, "cannot be accessed from Triton"):
        launch(source.cpu(), target)


@check(backends=CUDA_LIKE, package="triton")
def a_launch_waits_for_nothing(rig: Rig) -> None:
    """A Triton launch does not make the host wait."""
    launch, source, target = _compiled(rig)
    download = rig.download()
    launch(source, target)
    landed = all(download.tolist())
    rig.wait()
    expect("an earlier download has landed", landed, False)


@check(ORDERS, backends=CUDA_LIKE, package="triton")
def a_launch_is_work_on_the_current_stream(rig: Rig, order: str) -> None:
    """A Triton kernel runs on the current stream, so a refill on another overtakes it unless that waits."""
    side, (launch, source, target) = rig.api.Stream(), _compiled(rig)
    rig.stall()
    launch(source, target)
    if order == "ordered":
        side.wait_stream(rig.api.current_stream())
    with rig.api.stream(side):
        source.fill_(5)
    rig.wait()
    expect("the result", target[0].item(), 2 if order == "ordered" else 10)
