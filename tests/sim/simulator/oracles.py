"""Seeded properties against torch's and Python's own answers. `test_oracles.py` runs them on the simulator."""

import copy
import pickle

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import devsafe
import tests.conftest  # noqa: F401  (the seeded profile)
from devsafe._core.tensors import _pump

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.uint8, torch.complex64]
# The last is too large to be packed, and is cut into chunks.
shapes = st.lists(st.integers(0, 4), max_size=3) | st.just([3, 30_000])
devices = st.sampled_from(["cpu", "cuda:0", "cuda:1"])


@st.composite
def tensors(draw):
    shape, dtype = draw(shapes), draw(st.sampled_from(DTYPES))
    tensor = (torch.arange(torch.Size(shape).numel()) % 97 + draw(st.integers(0, 99))).view(shape).to(dtype)
    tensor = tensor.to(draw(devices)).permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


@st.composite
def modules(draw):
    """A tree with ties, shared children, and buffers that are and are not saved."""
    made, parameters = [], []
    for _ in range(draw(st.integers(1, 4))):
        module = nn.Module()
        for number, tensor in enumerate(draw(st.lists(tensors(), max_size=3))):
            role = draw(st.sampled_from(["parameter", "tied", "buffer", "unsaved"]))
            if role == "parameter" or (role == "tied" and not parameters):
                parameters.append(nn.Parameter(tensor, requires_grad=tensor.is_floating_point()))
            if role in ("buffer", "unsaved"):
                module.register_buffer(f"t{number}", tensor, persistent=role == "buffer")
            else:
                module.register_parameter(f"t{number}", draw(st.sampled_from(parameters[-2:])))
        for number, child in enumerate(draw(st.lists(st.sampled_from(made), max_size=2)) if made else []):
            module.add_module(f"m{number}", child)
        made.append(module)
    made[-1].register_buffer("count", torch.zeros(()))
    return made[-1]


def everything(module):
    return {name: x.detach().cpu() for name, x in [*module.named_parameters(), *module.named_buffers()]}


RELOCATIONS = [
    lambda module: module,
    lambda module: module.to("cpu", non_blocking=True),
    lambda module: module.to("cuda:1", non_blocking=True),
    lambda module: module.to("cuda:0").to("cpu", non_blocking=True),
]
relocations = st.sampled_from(RELOCATIONS)


@given(modules(), st.lists(st.tuples(relocations, relocations), min_size=1, max_size=3), st.data())
def a_sync_equals_load_state_dict(source, rounds, data):
    target, reference = copy.deepcopy(source), copy.deepcopy(source).cpu()
    transport, copying = data.draw(st.sampled_from(["host", "ipc"])), data.draw(st.booleans())
    with devsafe.WeightPublisher(source, transport=transport) as publisher:
        subscriber = devsafe.WeightSubscriber(publisher.name, target, copy=copying)
        for move_source, move_target in rounds:
            for tensor in (*source.parameters(), *source.buffers()):
                tensor.data.copy_(tensor.data + 1 if tensor.dtype != torch.bool else ~tensor.data)
            reference.load_state_dict(source.state_dict())
            move_source(source)
            move_target(target)
            assert publisher.publish() == subscriber.pull()
            subscriber.verify()
            torch.testing.assert_close(everything(target), everything(reference), rtol=0, atol=0)


@st.composite
def batches(draw):
    """Tensors, some of them twice and some still being downloaded, and the same values finished."""
    pool = draw(st.lists(tensors(), min_size=1, max_size=5))
    positions = draw(st.lists(st.integers(0, len(pool) - 1), max_size=7))
    is_late = [draw(st.booleans()) for _ in pool]
    finished = [x.cpu() if late else x for x, late in zip(pool, is_late, strict=True)]
    started = [x.to("cpu", non_blocking=True) if late else x for x, late in zip(pool, is_late, strict=True)]
    return [started[at] for at in positions], [finished[at] for at in positions]


def aliasing(batch):
    return [[one is other for one in batch] for other in batch]


@given(batches(), st.sampled_from(["auto", "ipc", "host", "copy"]))
def share_equals_pickle(batch, transport):
    started, finished = batch
    found = pickle.loads(pickle.dumps(devsafe.share(started, transport=transport))).open()
    expected = pickle.loads(pickle.dumps(finished))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert aliasing(found) == aliasing(expected)
    assert len({x.untyped_storage()._cdata for x in found}) == len(set(map(id, expected)))


@given(batches(), devices, st.sampled_from([None, torch.float16]), st.booleans())
def move_equals_to(batch, device, dtype, overlap):
    started, finished = batch
    if overlap:
        found = devsafe.move_async(started, device, dtype=dtype).wait()
    else:
        found = devsafe.move(started, device, dtype=dtype)
    found = [x.clone() for x in found], aliasing(found)
    expected = [x.to(device, dtype if x.is_floating_point() else None) for x in finished]
    torch.testing.assert_close(found[0], expected, rtol=0, atol=0)
    assert found[1] == aliasing(finished)


def check(name):
    _pump.CHUNK_BYTES = 2**18
    globals()[name]()
