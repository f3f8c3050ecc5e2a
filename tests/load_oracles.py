"""Generated checkpoints, and the comparison of `load` with torch.load and safetensors' load_file."""

import argparse
import collections
import contextlib

import torch
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import devsafe

names = st.sampled_from("abc")
grad_modes = st.sampled_from([contextlib.nullcontext, torch.no_grad, torch.inference_mode])
# The keys to read, and the names to skip at any depth.
selections = st.tuples(st.none() | st.lists(names), st.lists(names, max_size=2))
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint16, torch.float8_e4m3fn]


def labelled(tensor):
    tensor.label = "kept"
    return tensor


# Each is given the same few complex tensors, so that the results are tied in many ways.
FORMS = [
    lambda base: base,
    lambda base: base.detach(),
    lambda base: base.conj(),
    lambda base: base.clone().conj().imag,  # has the negative bit
    lambda base: base.t(),
    lambda base: base[1:, ::2],
    lambda base: base[:1].expand(4, 3),
    lambda base: base[:0],
    lambda base: base.real.long(),
    lambda base: base.detach().requires_grad_(),
    lambda base: torch.nn.Parameter(base),
    lambda base: labelled(torch.nn.Parameter(base.clone(), requires_grad=False)),
]


@st.composite
def training_states(draw):
    bases = [torch.complex(torch.arange(6.0), torch.full((6,), shift)).view(2, 3) for shift in (1.0, 2.0)]
    tensors = st.builds(lambda form, base: form(base), st.sampled_from(FORMS), st.sampled_from(bases))

    def containers(inner):
        dicts = st.dictionaries(names, inner, min_size=1)
        lists = st.lists(inner, min_size=1, max_size=3)
        objects = dicts.map(lambda fields: argparse.Namespace(**fields))
        twice = dicts.map(lambda shared: {"a": shared, "b": shared})
        return dicts | dicts.map(collections.OrderedDict) | lists | lists.map(tuple) | objects | twice

    trees = st.recursive(tensors | tensors | st.integers(0, 3), containers, max_leaves=5)
    return {name: draw(trees) for name in "abc"}


@st.composite
def flat_states(draw):
    # The last shape is large enough to be read ahead.
    shapes = st.sampled_from([(), (0, 2), (3,), (2, 5), (600, 500)])
    state = {}
    for number, name in enumerate("abc"):
        shape = torch.Size(draw(shapes))
        values = (torch.arange(shape.numel()) + number) % 101
        state[name] = values.view(shape).to(draw(st.sampled_from(DTYPES)))
    return state


def walk(value, path=()):
    """Everything in `value`, with the keys that lead to it."""
    yield path, value
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from walk(item, (*path, key))


def describe(value):
    """All that there is to a value, apart from its device, its ties and what it contains."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int) else type(value)
    layout = value.dtype, value.shape, value.stride(), value.storage_offset(), value.is_conj(), value.is_neg()
    return type(value), layout, value.requires_grad, value.is_leaf, value.is_inference(), vars(value)


def assert_alike(loaded, expected, device, keys, skip):
    if keys is not None:
        expected = {key: expected[key] for key in keys}
    ours, theirs = dict(walk(loaded)), dict(walk(expected))
    assert [(path, describe(ours[path])) for path in ours] == [
        (path, describe(theirs[path])) for path in theirs
    ]
    tensors = [path for path, value in ours.items() if isinstance(value, torch.Tensor)]
    for path in tensors:
        assert ours[path].device == torch.device("cpu" if set(path) & set(skip) else device)
        if ours[path].is_meta:
            continue
        assert ours[path].detach().cpu().tolist() == theirs[path].detach().cpu().tolist()
        for other in tensors:
            if ours[other].device == ours[path].device:
                assert ties(ours[path], ours[other]) == ties(theirs[path], theirs[other])


def ties(first, second):
    return first is second, first.untyped_storage() is second.untyped_storage()


def check_against_torch_load(folder, state, device, selection, mode):
    keys, skip = selection
    torch.save(state, folder / "state.pt")
    with mode(), torch.serialization.safe_globals([argparse.Namespace]):
        loaded = devsafe.load(folder / "state.pt", device, keys=keys, skip=skip)
        expected = torch.load(folder / "state.pt", map_location=device, weights_only=True)
    assert_alike(loaded, expected, device, keys, skip)


def check_against_load_file(folder, state, device, selection, mode):
    keys, skip = selection
    save_file(state, folder / "state.safetensors")
    with mode():
        loaded = devsafe.load(folder / "state.safetensors", device, keys=keys, skip=skip)
        # The copies have storages of their own, where load_file's tensors are parts of one mapping.
        expected = {key: tensor.clone() for key, tensor in load_file(folder / "state.safetensors").items()}
    if keys is None:  # Among empty tensors, safetensors' own order varies from call to call.
        loaded, expected = dict(sorted(loaded.items())), dict(sorted(expected.items()))
    assert_alike(loaded, expected, device, keys, skip)
