"""The rules inside a backward pass and on memory that is resized: a program that breaks each, and a near miss."""

import pytest
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils.checkpoint import checkpoint

from devsafe.sanitizer import sanitize
from tests.device.sanitizer.test_sanitizer import rules


def leaf():
    return torch.ones(4, device="cuda", requires_grad=True)


SCOPES = {"cuda": lambda stream: torch.cuda.stream(stream), "generic": lambda stream: stream}


@pytest.mark.parametrize("scope", SCOPES.values(), ids=SCOPES)
@pytest.mark.parametrize("waits", [False, True])
def test_a_hook_that_reads_a_gradient_on_a_side_stream(scope, waits):
    def program():
        side, weight = torch.cuda.Stream(), leaf()

        def log(tensor):
            if waits:
                side.wait_stream(torch.cuda.current_stream())
            with scope(side):
                tensor.grad.norm()

        weight.register_post_accumulate_grad_hook(log)
        (weight * 2).sum().backward()

    assert rules(program) == (set() if waits else {"stream-race"})


@pytest.mark.parametrize("waits", [False, True])
def test_backward_does_not_wait_for_a_stream_that_a_hook_chose(waits):
    def program():
        side, weight = torch.cuda.Stream(), leaf()

        def scale(tensor):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                tensor.grad.mul_(2)

        weight.register_post_accumulate_grad_hook(scale)
        (weight * 2).sum().backward()
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        weight.grad.norm()

    assert rules(program) == (set() if waits else {"stream-race"})


@pytest.mark.parametrize(
    ("waits", "records", "expected"),
    [(False, True, {"stream-race"}), (True, False, set()), (True, True, set())],
)
def test_a_custom_backward_on_a_side_stream(waits, records, expected):
    side = torch.cuda.Stream()

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                doubled = gradient * 2
            if records:
                gradient.record_stream(side)
                doubled.record_stream(main)
            if waits:
                main.wait_stream(side)
            return doubled

    assert rules(lambda: Double.apply(leaf().sin()).sum().backward()) == expected


@pytest.mark.parametrize("records", [False, True])
def test_a_gradient_that_a_hook_offloads_and_drops(records):
    def program():
        side, weight = torch.cuda.Stream(), leaf()

        def offload(tensor):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                tensor.grad.to("cpu", non_blocking=True)
            if records:
                tensor.grad.record_stream(side)
            tensor.grad = None

        weight.register_post_accumulate_grad_hook(offload)
        (weight * 2).sum().backward()
        torch.zeros(4, device="cuda")

    assert rules(program) == (set() if records else {"early-free"})


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("reentrant", [False, True])
def test_autograd_orders_branches_on_several_streams_and_their_hooks(reentrant):
    def program():
        main, weight, branches = torch.cuda.current_stream(), leaf(), []
        trunk = weight * 2
        for side in (torch.cuda.Stream(), torch.cuda.Stream()):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                branches.append(checkpoint(torch.sin, trunk, use_reentrant=reentrant))
                branches[-1].register_hook(lambda gradient: gradient * 2)
            main.wait_stream(side)
        (branches[0] * branches[1]).sum().backward()
        assert weight.grad.norm().item() > 0

    assert rules(program) == set()


@pytest.mark.parametrize("records", [False, True])
def test_an_activation_that_backward_onloads_on_a_side_stream(records):
    def program():
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()

        def unpack(stored):
            with torch.cuda.stream(side):
                activation = stored.to("cuda", non_blocking=True)
            main.wait_stream(side)
            if records:
                activation.record_stream(main)
            return activation

        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().cpu().pin_memory(), unpack):
            leaf().sin().sin().sum().backward()

    assert rules(program) == (set() if records else {"early-free"})


def record_unseen(x, side):
    with no_dispatch():
        x.record_stream(side)


FREES = {
    "resize_(0)": lambda x: x.untyped_storage().resize_(0),
    "growth": lambda x: x.untyped_storage().resize_(4096),
    "tensor growth": lambda x: x.resize_(4096),
    "data": lambda x: setattr(x, "data", torch.empty(0, device="cuda")),
    "set_": lambda x: x.set_(),
}


@pytest.mark.parametrize("free", FREES.values(), ids=FREES)
@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        (lambda x, side: None, {"early-free"}),
        (record_unseen, set()),
        (lambda x, side: torch.cuda.current_stream().wait_stream(side), set()),
    ],
)
def test_freeing_memory_under_a_living_tensor(free, guard, expected):
    def program():
        side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x * 2
        guard(x, side)
        free(x)
        torch.zeros(4, device="cuda")

    assert rules(program) == expected


@pytest.mark.parametrize("records_again", [False, True])
def test_memory_that_is_taken_again_has_a_new_pool_and_no_record(records_again):
    """As FSDP gathers a parameter on one stream, uses it on another, and frees it."""
    with sanitize(raises=False) as report:
        main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), torch.empty(4, device="cuda")
        x.untyped_storage().resize_(0)
        for records in (True, records_again, True):
            with torch.cuda.stream(side):
                x.untyped_storage().resize_(16)
                x.fill_(1)
            main.wait_stream(side)
            x.sum()
            if records:
                x.record_stream(main)
            x.untyped_storage().resize_(0)
    lines = [[site.code for site in finding.sites] for finding in report.findings]
    freed_used_reused = ["x.untyped_storage().resize_(0)", "x.sum()", "x.untyped_storage().resize_(16)"]
    assert lines == ([] if records_again else [freed_used_reused])
