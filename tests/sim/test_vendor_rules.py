"""The library under each vendor's rule. Where the simulator has no such vendor, the rule is imposed on it."""

import pytest

from tests.processes import run_script

START = """
import pickle, sys, types, warnings, numpy, pytest, torch, devsafe, devsafe.sim
from safetensors.torch import save_file
from torch import nn
from devsafe import WeightPublisher, WeightSubscriber

card = torch.device(torch.accelerator.current_accelerator().type, 0)

def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
"""


def test_mps_downloads_only_to_addresses_that_four_divides(tmp_path):
    source = """
def odd_sizes(value):
    state = {"actions": torch.full((3,), value).half(), "value": torch.full((1,), value).half()}
    state |= {"done": torch.full((1,), value % 2 > 0), "valid": torch.full((3,), value % 2 > 0)}
    # Too large to be bundled, and with rows that end at odd addresses when they are cut into chunks.
    state["large"] = torch.full((3, 2**17 + 1), value, dtype=torch.uint8)
    return state | {"turned": torch.full((3, 5), value).half().t()}

from devsafe._core.tensors import _pump
_pump.CHUNK_BYTES = 2**18
source, target = devsafe.move(odd_sizes(1), card), devsafe.move(odd_sizes(0), card)
with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
    assert publisher.publish() == subscriber.pull()
    subscriber.verify()
for found in devsafe.move(target, "cpu"), devsafe.move_async(target, "cpu").wait(), devsafe.share(target).open():
    assert_same(found, odd_sizes(1))

with pytest.raises(RuntimeError, match="Unaligned blit request"):
    torch.empty(4, dtype=torch.half)[1:].copy_(source["actions"])
"""
    run_script(tmp_path, START + source, sim="--backend mps")


def test_mps_cannot_resize_a_storage(tmp_path):
    """test_bus.py shows that small weights cross together all the same."""
    source = """
with pytest.raises(RuntimeError, match="unexpected device type mps"):
    torch.ones(2, device=card).untyped_storage().resize_(0)
assert torch.ones(2, device=card).resize_(4)[:2].tolist() == [1, 1]
"""
    run_script(tmp_path, START + source, sim="--backend mps")


def test_streams_do_not_mean_that_a_pageable_download_is_complete(tmp_path):
    """XPU has streams, and leaves such a download running."""
    source = """
from devsafe._core import _backend

waited = []
_backend.cards_in_use = lambda: [torch.device(kind, 0)]
_backend.wait_for_device = lambda card: waited.append(card.type)
for kind in "cuda", "xpu":
    assert _backend.has_streams(torch.device(kind, 0))
    devsafe.move(torch.ones(2), "cpu", dtype=torch.half)
assert waited == ["xpu"]
"""
    run_script(tmp_path, START + source, sim="")


def test_mps_has_no_float64(tmp_path):
    source = """
with pytest.raises(TypeError, match="float64"):
    torch.ones(2, device=card).double()

batch = {"rewards": numpy.array([0.5, 1.5]), "returns": [0.5, 1.5], "steps": numpy.array([1, 2])}
moved = devsafe.move(batch, card, tensorize=list(batch))
assert [(x.dtype, x.device) for x in moved.values()] == [(torch.float32, card)] * 2 + [(torch.int64, card)]
assert moved["rewards"].tolist() == [0.5, 1.5]

doubles = {"a": torch.ones(2), "b": torch.ones(3).double(), "c": torch.ones(2**16).double()}
singles = {key: value.float() for key, value in doubles.items()}
with pytest.raises(devsafe.DevsafeError, match="move [bc] .*dtype=torch.float32"):
    devsafe.move(doubles, card)
on_card = devsafe.move(doubles, card, dtype=torch.float32)
assert_same(on_card, singles)
assert_same(devsafe.move(on_card, "cpu", dtype=torch.float64)["c"], doubles["c"])
assert_same(devsafe.move(on_card, "cpu", dtype=torch.float64)["b"], doubles["b"])

parcel = devsafe.share(doubles)
with pytest.raises(devsafe.DevsafeError, match="dtype=torch.float32"):
    parcel.open(card)
assert_same(devsafe.move(parcel.open("cpu"), card, dtype=torch.float32), singles)

target = {key: torch.zeros_like(value) for key, value in on_card.items()}
with WeightPublisher(doubles) as publisher, WeightSubscriber(publisher.name, target, cast=True) as subscriber:
    assert publisher.publish() == subscriber.pull()
    subscriber.verify()
assert_same(target, singles)

from tests.checkpoints import write_distributed
save_file(doubles, "model.safetensors")
torch.save(doubles, "model.pt")
for path in "model.safetensors", "model.pt", write_distributed("distributed", doubles):
    with pytest.raises(devsafe.CheckpointError, match=f"{path}.*no torch.float64.*dtype=torch.float32"):
        devsafe.load(path)
    assert_same(devsafe.move(devsafe.load(path, "cpu"), card, dtype=torch.float32), singles)
    assert_same(devsafe.load(path, skip=["b", "c"]), doubles)
devsafe.synchronize(on_card)
"""
    run_script(tmp_path, START + source, sim="--backend mps", cwd=tmp_path)


def test_wsl2_pins_only_so_much(tmp_path):
    source = """
ballast, size = [], 2**29
while size:
    try:
        ballast.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))
    except RuntimeError:
        size //= 2
assert sum(map(len, ballast)) <= 2**29

batch = {"small": torch.rand(3), "other": torch.rand(5), "large": torch.rand(2**20)}
source = devsafe.move(batch, card)
target = {key: torch.zeros_like(value) for key, value in source.items()}
with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
    assert publisher.publish() == subscriber.pull() == subscriber.version
save_file(batch, "model.safetensors")
assert_same(devsafe.load("model.safetensors", card), batch)
assert_same(devsafe.move_async(target, "cpu").wait(), batch)
assert_same(devsafe.share(target, transport="host").open(), batch)
"""
    run_script(tmp_path, START + source, sim="--platform wsl2", cwd=tmp_path)


ROCM = "58580000-0000-0000-0000-000000000000"
TWICE = "1a2b3c4d-0000-0000-0000-000000000000"


@pytest.mark.parametrize("uuids", [[ROCM, ROCM], [ROCM, TWICE], [TWICE, TWICE]])
def test_a_uuid_that_other_cards_may_have_identifies_none(tmp_path, uuids):
    source = f"""
torch.cuda.init()
describe = torch.cuda.get_device_properties

def without_serial(index):
    return types.SimpleNamespace(uuid={uuids}[index], total_memory=describe(index).total_memory)

torch.cuda.get_device_properties = without_serial
assert devsafe.device_id(0) is None
assert (devsafe.device_id(1) is None) == {uuids[0] == uuids[1]}

x = torch.ones(4, device="cuda:0")
with pytest.raises(devsafe.DevsafeError, match="no UUID"):
    devsafe.share(x, transport="ipc")
parcel = devsafe.share(x, transport="copy")

import os
os.getpid = lambda: 0  # As another process.
with pytest.warns(devsafe.StagingWarning, match="no known UUID"):
    assert parcel.open().is_cpu
"""
    run_script(tmp_path, START + source, sim="--devices 2")


def test_ascends_tiled_weights_are_never_taken_for_plain_bytes(tmp_path):
    source = """
class Tiling(torch.overrides.TorchFunctionMode):
    '''Only torch_npu's own conversions know where a tiled tensor's elements are.'''

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.Tensor.view, torch.Tensor.data_ptr) and id(arguments[0]) in tiled:
            raise SystemExit(f"{function} on a tiled tensor")
        return function(*arguments, **(options or {}))

tiled = set()
sys.modules["torch_npu"] = types.SimpleNamespace(get_npu_format=lambda x: 29 if id(x) in tiled else 2)
trainer, worker = nn.Linear(4, 4).to(card), nn.Linear(4, 4).to(card)
advice = "weight.*FRACTAL_NZ.*npu_format_cast"

with WeightPublisher(trainer) as publisher, WeightSubscriber(publisher.name, worker) as subscriber:
    assert publisher.publish() == subscriber.pull() == 1
    # An engine converts its weights once they have been loaded, which gives them new memory.
    worker.weight.data = worker.weight.data.clone()
    tiled.add(id(worker.weight))
    publisher.publish()
    with pytest.raises(devsafe.DevsafeError, match=advice):
        subscriber.pull()
    with pytest.raises(devsafe.DevsafeError, match=advice):
        WeightSubscriber(publisher.name, worker)
    with pytest.raises(devsafe.DevsafeError, match=advice):
        WeightPublisher(worker)
    tiled.clear()
    assert subscriber.pull() == 2

batch = {"plain": torch.rand(4, 4, device=card), "tiled": torch.rand(4, 4, device=card)}
tiled.add(id(batch["tiled"]))
with Tiling():
    moved, parcel = devsafe.move(batch, "cpu"), devsafe.share(batch, transport="copy")
assert_same(moved, batch)
assert_same(parcel.open(), batch)
"""
    run_script(tmp_path, START + source, sim="--backend npu")


def test_an_export_shares_no_stream_with_the_program(tmp_path):
    """An allocator segment belongs to one stream, and a handle exposes all of its segment."""
    source = """
streams = []
empty = torch.empty

def noting(*sizes, **options):
    if options.get("device") == card and sizes == (parcel_bytes,):
        streams.append(torch.cuda.current_stream(card))
    return empty(*sizes, **options)

x = torch.arange(2**10, device=card, dtype=torch.uint8)
parcel_bytes, torch.empty = x.nbytes, noting
parcel = devsafe.share(x, transport="ipc")
pooled = {torch.cuda.Stream(card, priority=-priority) for priority in range(4) for _ in range(64)}
assert len(pooled) == 4 * 32
assert len(streams) == 1 and streams[0] not in {*pooled, torch.cuda.default_stream(card)}
assert_same(parcel.open(), x)
"""
    run_script(tmp_path, START + source, sim="")
