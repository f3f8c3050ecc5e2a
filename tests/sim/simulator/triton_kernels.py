"""Triton on the simulator. test_triton.py runs these in one process that has Triton on its path."""

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.language.extra import libdevice

import devsafe.sim
from devsafe._tools.verify.checks import all_checks
from devsafe._tools.verify.rig import Rig
from devsafe.sanitizer import sanitize


@triton.jit
def scale(source, target, factor, count, BLOCK: tl.constexpr = 4):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) * factor, mask=at < count)


def ones_and_zeros(count=4):
    pair = torch.ones(count, device="cuda"), torch.zeros(count, device="cuda")
    torch.cuda.synchronize()
    return pair


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator, args))
        return operator(*args, **(kwargs or {}))


def test_a_launch_is_one_operator_that_names_what_it_reads_and_writes():
    source, target = ones_and_zeros(6)
    before = devsafe.sim.stats()[0]
    with Operators() as mode:
        scale[lambda meta: (triton.cdiv(meta["count"], meta["BLOCK"]),)](source, target, 3.0, 6, num_warps=2)
    after = devsafe.sim.stats()[0]
    ((operator, (name, read, written, *_)),) = mode.seen
    assert [argument.name for argument in operator._schema.arguments if argument.is_write] == ["written"]
    assert (name, list(map(id, read)), list(map(id, written))) == ("scale", [id(source)], [id(target)])
    assert (after.copies, after.waits) == (before.copies, before.waits)
    assert target.tolist() == [3] * 6 and target._version == 0


def test_a_launch_finds_an_upload_and_waits_for_no_download():
    _, target = ones_and_zeros()
    source = torch.full((4,), 2.0).pin_memory().to("cuda", non_blocking=True)
    on_host = torch.zeros(4).pin_memory().copy_(source, non_blocking=True)
    scale[(1,)](source, target, 2.0, 4)
    assert on_host.tolist() == [0] * 4
    assert target.tolist() == [4] * 4


@pytest.mark.parametrize("launch_first", [True, False])
def test_a_launch_races_like_any_kernel(launch_first):
    source, target = ones_and_zeros()
    steps = [lambda: scale[(1,)](source, target, 2.0, 4), lambda: source.fill_(5)]
    with sanitize(raises=False) as report:
        for step in steps if launch_first else reversed(steps):
            with torch.cuda.stream(torch.cuda.Stream()):
                step()
        torch.cuda.synchronize()
    assert target.tolist() == [10 if launch_first else 2] * 4
    assert list(report.rules) == ["stream-race"]


def test_streams_may_share_an_input_and_split_an_output():
    @triton.jit
    def fill_half(source, target, half):
        at = half * 4 + tl.arange(0, 4)
        tl.store(target + at, tl.load(source + at) + half)

    source, target = ones_and_zeros(8)
    with sanitize():
        for half in range(2):
            with torch.cuda.stream(torch.cuda.Stream()):
                fill_half[(1,)](source, target, half)
        torch.cuda.synchronize()
    assert target.tolist() == [1] * 4 + [2] * 4


def test_a_host_tensor_is_refused():
    source, target = ones_and_zeros()
    with pytest.raises(ValueError, match=r"Pointer argument \(at 1\) cannot be accessed from Triton"):
        scale[(1,)](source, target.cpu(), 2.0, 4)


def test_a_store_outside_every_tensor_raises_and_changes_nothing():
    source, target = ones_and_zeros()
    scale[(2,)](source, torch.empty(8, device="cuda"), 2.0, 8)  # a load may overrun
    with pytest.raises(torch.AcceleratorError, match=r"(?s)illegal memory access.*scale"):
        scale[(2,)](source, target, 2.0, 8)
    assert target.tolist() == [0] * 4


def test_autotune_takes_the_first_configuration_that_pruning_leaves():
    configs = [triton.Config({"BLOCK": size}) for size in (1, 2, 4)]
    pruning = {"early_config_prune": lambda configs, *args, **kwargs: configs[1:]}

    @triton.autotune(configs, key=[], prune_configs_by=pruning)
    @triton.jit
    def count(total, BLOCK: tl.constexpr):
        tl.atomic_add(total, tl.full((BLOCK,), 1.0, tl.float32).sum())

    total = torch.zeros(1, device="cuda")
    count[(3,)](total)
    assert total.item() == 6 and count.best_config is configs[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_arithmetic_agrees_with_torch(dtype):
    @triton.jit
    def mix(left, right, sums, products, curves, shift, negate):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        x, y = tl.load(left + at), tl.load(right + at)
        tl.store(sums + at, tl.where(x < y, x * 0.5 + y, -x))
        tl.store(products + at, tl.dot(x, y, input_precision="ieee"))
        curve = libdevice.tanh(x.to(tl.float32) + shift.to(tl.float32))
        tl.store(curves + at, -curve if negate else curve)

    x, y = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    sums, products, curves = (torch.empty_like(x) for _ in range(3))
    mix[(1,)](x, y, sums, products, curves, 0.25, True)
    assert sums.equal(torch.where(x < y, x * 0.5 + y, -x))
    assert curves.equal(-(x.float() + 0.25).tanh().to(dtype))
    torch.testing.assert_close(products, x @ y)


def test_bfloat16_reductions_agree_with_torch():
    @triton.jit
    def add(left, right):
        return left + right

    @triton.jit
    def summarize(source, target, running):
        x = tl.load(source + tl.arange(0, 4))
        tl.store(target, tl.sum(x))
        tl.store(target + 1, tl.max(x))
        tl.store(target + 2, tl.min(x))
        tl.store(target + 3, tl.reduce(x, 0, add))
        tl.store(target + 4, tl.argmin(x, 0))
        tl.store(running + tl.arange(0, 4), tl.cumsum(x, 0))
        tl.atomic_add(target + 5, tl.sum(x))

    source = torch.tensor([1.5, -2, 4, -0.25], dtype=torch.bfloat16, device="cuda")
    target, running = source.new_ones(6), source.new_empty(4)
    summarize[(1,)](source, target, running)
    assert target.tolist() == [3.25, 4, -2, 3.25, 1, 4.25] and running.equal(source.cumsum(0))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_is_rounded_to_nearest_and_saturates(dtype):
    source, largest = torch.linspace(-7e4, 7e4, 64).tan().mul(300).cuda(), torch.finfo(dtype).max
    narrow = torch.empty(64, dtype=dtype, device="cuda")
    scale[(1,)](source, narrow, 1.0, 64, 64)
    assert narrow.float().equal(source.clamp(-largest, largest).to(dtype).float())


def test_programs_can_ask_triton_about_the_gpu():
    driver = triton.runtime.driver.active
    assert (driver.get_current_target().backend, driver.get_current_target().arch) == ("cuda", 80)
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == 108


def test_a_launch_inside_torch_compile():
    @torch.compile(fullgraph=True)
    def tripled(source):
        target = torch.empty_like(source)
        scale[(1,)](source, target, 3.0, 4, 4)
        return target + 1

    assert tripled(ones_and_zeros()[0]).tolist() == [4] * 4


def test_a_kernel_follows_a_table_of_pointers():
    @triton.jit
    def clear_each(table):
        tl.store(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4), 0.0)

    layers = [torch.ones(4, device="cuda") for _ in range(2)]
    table = torch.tensor([layer.data_ptr() for layer in layers], device="cuda")
    with Operators() as mode:
        clear_each[(2,)](table)
    assert list(map(torch.Tensor.untyped_storage, mode.seen[0][1][2])) == [
        x.untyped_storage() for x in layers
    ]
    assert torch.cat(layers).tolist() == [0] * 8


def test_a_kernel_reaches_pinned_memory_and_a_peer():
    source, target = torch.ones(4).pin_memory(), torch.zeros(4, device="cuda:1")
    scale[(1,)](source, target, 2.0, 4)
    assert target.tolist() == [2] * 4


def test_a_graph_replays_a_launch_with_new_indices():
    @triton.jit
    def put(cache, slot, value):
        at = tl.load(slot)
        tl.store(cache + at, tl.load(value), mask=at >= 0)

    (value, cache), slot = ones_and_zeros(), torch.tensor([-1], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        put[(1,)](cache, slot, value * 3)
    for at in (2, 0):
        slot.fill_(at)
        graph.replay()
    assert cache.tolist() == [3, 0, 3, 0]


@pytest.mark.parametrize("check", [check for check in all_checks() if check.package == "triton"])
def test_what_doctor_verifies(check):
    assert check.obstacle(Rig.find()) is None
    for case in check.cases:
        check.run(Rig.find(), case)
