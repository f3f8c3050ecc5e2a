"""Fails when torch changes something private that devsafe/sanitizer/hooks/_private.py relies on."""

import weakref

import pytest
import safetensors.torch
import torch

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._operators import describe

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        _private.BACKWARD,
        _private.SYNCHRONIZE,
        _private.EXPORT,
        _private.IMPORT,
        *_private.SHARE_HOST,
        (safetensors.torch, "_to_ndarray"),
    ],
)
def test_the_wrapped_function_exists(owner, name):
    assert callable(getattr(owner, name, None)), f"{name} has moved, so the sanitizer no longer sees it"


def test_a_storage_keeps_one_python_object_for_as_long_as_it_lives():
    tensor = torch.ones(4)
    reference = weakref.ref(tensor.untyped_storage())
    view = tensor[1:]
    del tensor
    assert reference() is view.untyped_storage()
    del view
    assert reference() is None


def test_a_backward_pass_can_be_told_from_other_work():
    seen = []
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(_private.in_backward()))
    leaf.backward()
    assert [*seen, _private.in_backward()] == [True, False]


def test_native_types_take_and_give_back_a_method():
    original, stream = vars(torch.Stream)["query"], torch.Stream(device="cpu")
    _private.set_attribute(torch.Stream, "query", lambda self: "replaced")
    try:
        assert stream.query() == "replaced"
    finally:
        _private.set_attribute(torch.Stream, "query", original)
    assert stream.query() is True


def test_schemas_tell_reads_writes_views_and_waits():
    assert describe(aten.add.out).touched == ((0, "self", False), (1, "other", False), (3, "out", True))
    assert describe(aten._foreach_mul_.Scalar).touched == ((0, "self", True),)
    assert all(describe(view).inert for view in (aten.view.default, aten.t_.default, aten.split.Tensor))
    assert describe(aten.zeros_like.default).touched == ()
    waiting = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2)
    assert all(describe(operator.default).waits for operator in waiting)
    assert [describe(operator).composite for operator in (aten.to.device, aten._to_copy.default)] == [
        True,
        False,
    ]
