"""`publish` and `pull` against `load_state_dict(state_dict())`, on generated modules, and generators
against the pairs that they gave."""

from copy import deepcopy
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from devsafe import WeightMismatchError, WeightPublisher, WeightSubscriber, fingerprint

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Plain(nn.Module):
    """`notes` records what hooks and overrides have seen, so that their order and their arguments count too."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        self.register_buffer("average", torch.randn(2, 2))
        self.register_buffer("cache", torch.randn(2, 2), persistent=False)
        self.notes, self.step = [], torch.randint(100, ()).item()

    def note(self, *words):
        self.notes.append((*words, sum(parameter.sum().item() for parameter in self.parameters())))


class WithExtraState(Plain):
    def get_extra_state(self):
        return {"step": self.step, "scale": self.cache[0]}

    def set_extra_state(self, state):
        self.step, self.cache = state["step"], self.weight.detach() * state["scale"]
        self.note("extra state")


class WithOverrides(Plain):
    _version = 3

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}step"] = self.step

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.step = state.pop(f"{prefix}step")
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.note("override", metadata["version"])


class Norm(Plain, nn.BatchNorm1d):
    def __init__(self):
        nn.BatchNorm1d.__init__(self, 2)
        self(torch.randn(3, 2))
        self.notes, self.step = [], 0


def save_transposed(module, state, prefix, _):
    state[f"{prefix}bias_seen"] = torch.tensor(module.step)
    state[f"{prefix}weight"] = state[f"{prefix}weight"].t()


def load_transposed(module, state, prefix, *_):
    module.note("pre-hook", state.pop(f"{prefix}bias_seen").item())
    state[f"{prefix}weight"] = state[f"{prefix}weight"].t()


def add_hooks(module, hooks):
    if "before saving" in hooks:
        module.register_state_dict_pre_hook(lambda module, *_: module.weight.data.clamp_(-1, 1))
    if "saves another form" in hooks:
        module.register_state_dict_post_hook(save_transposed)
        module.register_load_state_dict_pre_hook(load_transposed)
    if "after loading" in hooks:
        module.register_load_state_dict_post_hook(lambda module, _: module.note("post-hook"))


HOOKS = st.sets(st.sampled_from(["before saving", "saves another form", "after loading"]))
NODES = st.tuples(
    st.sampled_from([Plain, Plain, WithExtraState, WithOverrides, Norm]), st.just(set()) | HOOKS
)
TREES = st.recursive(
    st.tuples(NODES, st.just([])), lambda trees: st.tuples(NODES, st.lists(trees, max_size=3)), max_leaves=4
)


def grow(tree):
    (cls, hooks), children = tree
    module = cls()
    add_hooks(module, hooks)
    for number, child in enumerate(children):
        module.add_module(f"child{number}", grow(child))
    return module


def build(tree, is_tied, seed):
    torch.manual_seed(seed)
    root = grow(tree)
    if is_tied:
        root.again = next(root.children(), None)
        root.tied = nn.Parameter(torch.randn(2))
        root.tied_too = root.tied
    return root


def everything(root):
    tensors = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
    return {name: x.tolist() for name, x in tensors}, [
        (module.notes, module.step) for module in root.modules()
    ]


@settings(max_examples=120)
@given(TREES, st.booleans())
def test_a_pull_does_what_load_state_dict_does(tree, is_tied):
    source, target, oracle = (build(tree, is_tied, seed) for seed in (0, 1, 1))
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        for _ in range(2):
            for parameter in source.parameters():
                parameter.data += 0.5
            publisher.publish()
            oracle.state_dict()  # A pull looks at that first, to refuse a target that does not fit.
            oracle.load_state_dict(source.state_dict())
            subscriber.pull()
            assert everything(target) == everything(oracle)
            assert list(fingerprint(target)) == list(oracle.state_dict())


DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int64, torch.uint8, torch.bool]
SHAPES = st.lists(st.integers(0, 4), max_size=3) | st.just([300, 301])
ENTRIES = st.lists(st.tuples(st.sampled_from(DTYPES), SHAPES, st.booleans()), min_size=1, max_size=5)
FAULTS = st.sampled_from([None, None, "raises", "ends early", "another shape", "another name", "repeats"])
STEPS = st.lists(st.tuples(FAULTS, st.integers(0, 5), st.none() | st.integers(0, 5)), min_size=1, max_size=5)


def make_state(entries, seed):
    torch.manual_seed(seed)
    state = {"_extra_state": {"seed": seed}}
    for number, (dtype, shape, is_transposed) in enumerate(entries):
        tensor = (torch.rand(shape) * 100).to(dtype)
        state[f"tensor{number}"] = tensor.transpose(0, -1) if is_transposed else tensor
    return state


def generate(state, fault, at):
    """The state's pairs. Each tensor is wiped once the next is asked for, as in a buffer that is reused."""
    for number, (name, value) in enumerate(state.items()):
        if number == 1 + at % (len(state) - 1):
            if fault == "raises":
                raise OSError("the generator's own")
            if fault == "ends early":
                return
            if fault == "another shape":
                value = value[None]
            if fault == "another name":
                name = "other"
            if fault == "repeats":
                yield name, value
        given = deepcopy(value)
        yield name, given
        given.clear() if name == "_extra_state" else given.zero_()


@settings(max_examples=80)
@given(ENTRIES, STEPS, st.sampled_from([None, torch.float16]))
def test_a_stream_gives_what_the_last_whole_generator_gave(entries, steps, dtype):
    """Each step is a generator's fault and where it strikes, and how many pairs a reader takes before giving up."""
    latest = make_state(entries, 0)
    with WeightPublisher(generate(latest, None, 0), dtype=dtype) as publisher:
        version, held = publisher.publish(), 0
        subscriber = WeightSubscriber(publisher.name)
        for seed, (fault, at, abandoned_after) in enumerate(steps, 1):
            state = make_state(entries, seed)
            if fault:
                with pytest.raises(OSError if fault == "raises" else WeightMismatchError):
                    publisher.publish(source=generate(state, fault, at))
            else:
                latest, version = state, version + 1
                assert publisher.publish(source=generate(state, None, 0)) == version
            pairs = subscriber.stream()
            if held == version:
                assert pairs is None
            elif abandoned_after is None:
                found, held = dict(pairs), version
                assert found["_extra_state"] == latest["_extra_state"]
                assert list(found) == [*list(latest)[1:], "_extra_state"]
                for name, tensor in list(latest.items())[1:]:
                    sent = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
                    torch.testing.assert_close(found[name], sent, rtol=0, atol=0)
            elif list(islice(pairs, min(abandoned_after, len(latest)))):
                held = 0
            assert (publisher.version, subscriber.version) == (version, held)
