"""`fingerprint`: what changes it, what does not, and the values that users have logged."""

import hashlib
import struct

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from devsafe import DevsafeError, fingerprint
from tests.library.weights.peers import Counted, fill

DTYPES = [torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def number(tensor, **options):
    return fingerprint({"w": tensor}, **options)["w"]


def bits(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


@st.composite
def tensors(draw, dims=(0, 3)):
    shape = draw(st.lists(st.integers(1, 5), min_size=dims[0], max_size=dims[1]) | st.just([521, 523]))
    dtype, count = draw(st.sampled_from(DTYPES)), torch.Size(shape).numel()
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    # Few distinct bytes, with the sign bit among them, are harder for a checksum than noise is.
    choices = torch.tensor(draw(st.sampled_from([[0, 128], list(range(256))])), dtype=torch.uint8)
    raw = choices[torch.randint(len(choices), (count * dtype.itemsize,), generator=generator)]
    return raw.view(dtype).view(shape)


@given(tensors(), st.data())
def test_one_flipped_bit_changes_it(tensor, data):
    other = tensor.clone()
    bits(other)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert number(other) != number(tensor)


@given(tensors(dims=(1, 3)), st.data())
def test_two_swapped_values_change_it(tensor, data):
    first, second = (data.draw(st.integers(0, tensor.numel() - 1)) for _ in range(2))
    other = tensor.clone()
    rows = bits(other).view(tensor.numel(), -1)
    rows[[first, second]] = rows[[second, first]]
    assert (number(other) == number(tensor)) == bits(other).equal(bits(tensor))


@given(tensors(dims=(2, 2)))
def test_a_transpose_the_shape_and_the_dtype_change_it(tensor):
    square = tensor[: min(tensor.shape), : min(tensor.shape)]
    assume(not bits(square.t()).equal(bits(square)))
    assert number(square.t()) != number(square)
    other_dtype = {1: torch.int8, 2: torch.float16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    assert len({number(tensor), number(tensor.flatten()), number(tensor.view(other_dtype))}) == 3


@given(tensors(dims=(1, 3)), st.data())
def test_strides_and_offsets_do_not_change_it(tensor, data):
    order = data.draw(st.permutations(range(tensor.dim())))
    permuted = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
    strided = torch.stack([tensor, tensor], -1)[..., 1]
    shifted = torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)
    assert {number(permuted), number(strided), number(shifted)} == {number(tensor)}


def test_views_that_torch_has_yet_to_resolve():
    z = torch.randn(3, dtype=torch.complex64)
    for lazy in z.conj(), z.conj().imag, z[:1].expand(2, 3):
        assert number(lazy) == number(torch.tensor(lazy.tolist(), dtype=lazy.dtype))


def test_dtype_casts_floats_only():
    state = {"w": torch.randn(5), "steps": torch.tensor(70_001)}
    cast = state | {"w": state["w"].bfloat16()}
    assert fingerprint(state, dtype=torch.bfloat16) == fingerprint(cast) != fingerprint(state)


def test_every_kind_of_source_gives_the_names_of_the_state_dict_in_order():
    model = Counted()
    found = fingerprint(model)
    assert list(found) == list(model.state_dict())
    for source in model.state_dict(), model.state_dict, lambda: iter(model.state_dict().items()):
        assert list(fingerprint(source).items()) == list(found.items())
    fill(model, 1)
    assert not set(fingerprint(model).values()) & set(found.values())
    with pytest.raises(DevsafeError, match="meta device"):
        fingerprint(model.to("meta"))


def test_it_follows_its_definition():
    """In Python's own integers, over more than one block."""

    def hashed(*values):
        return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "little") >> 1

    values = torch.randint(-(2**31), 2**31, (2**18 + 5,), dtype=torch.int32)
    table = struct.unpack(f"<{2**18}Q", hashlib.shake_128(b"devsafe fingerprint").digest(2**21))
    blocks = [hashed(block) | 1 for block in range(2)]
    total = sum(word * (table[at % 2**18] | 1) * blocks[at >> 18] for at, word in enumerate(values.tolist()))
    assert number(values) == hashed(f"torch.int32 ({2**18 + 5},)", total % 2**64)


def test_the_values_that_users_have_logged():
    state = {
        "float": torch.arange(6.0).view(2, 3),
        "half": torch.arange(3.0).bfloat16(),
        "mask": torch.tensor([True, False, True]),
        "scalar": torch.tensor(-7),
        "empty": torch.zeros(0, 2),
        "large": torch.arange(2**21 + 1, dtype=torch.int32),
        "_extra_state": {"step": 3, "name": "é", "scales": [torch.ones(2), 0.5, None]},
    }
    assert list(fingerprint(state).values()) == [
        130734488849338313,
        6620166369485722050,
        3352581493971204563,
        7772878657654876904,
        328235994640223394,
        35798944270327055,
        832661953112205454,
    ]
