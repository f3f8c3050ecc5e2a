"""The private torch APIs that weight sync relies on. A failure here means that torch has changed."""

import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.hooks import RemovableHandle

from devsafe._core._torch_private import (
    copy_each,
    hooks_after_loading,
    is_wrapper_tensor,
    layout_guard,
    module_tables,
    shapes_its_state_dict,
    split_factor,
    storage_is_shared,
    tables_in_vars,
    unsaved_buffers,
)


def test_a_module_keeps_its_members_in_three_dicts():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    module.child = nn.ReLU()
    assert list(map(list, module_tables(module))) == [["weight", "bias"], ["saved", "unsaved"], ["child"]]
    assert unsaved_buffers(module) == {"unsaved"}
    assert tables_in_vars(vars(module)) == module_tables(module)


def test_a_modules_hooks_can_be_seen():
    for register in nn.Module.register_state_dict_pre_hook, nn.Module.register_state_dict_post_hook:
        module = nn.ReLU()
        assert not shapes_its_state_dict(module)
        before = RemovableHandle.next_id
        register(module, lambda *_: None)
        assert shapes_its_state_dict(module) and RemovableHandle.next_id != before
    module.register_load_state_dict_post_hook(print)
    assert hooks_after_loading(module) == [print]


def test_lists_of_tensors_can_be_copied_with_a_cast():
    copy_each(targets := [torch.zeros(1).half()], [torch.ones(1)])
    assert targets[0] == 1


def test_a_strided_shard_says_how_it_was_cut_before():
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    assert (split_factor(Shard(0)), split_factor(_StridedShard(0, split_factor=2))) == (1, 2)


def test_wrapper_subclasses_can_be_told_apart():
    assert is_wrapper_tensor(TwoTensor(torch.ones(1), torch.ones(1)))
    assert not is_wrapper_tensor(nn.Parameter(torch.ones(1)))


def test_the_layout_guard_sees_each_change():
    tensor = torch.ones(2, 2, dtype=torch.complex64)
    unchanged = layout_guard([tensor])
    assert unchanged(tensor)
    for other in tensor.t(), tensor[:1], tensor.view(torch.int64), tensor.conj(), tensor.to("meta"):
        assert not unchanged(other)
    assert not unchanged(tensor.to_sparse())


def test_the_use_count_shows_an_alias():
    tensor = torch.ones(1)
    assert not storage_is_shared(tensor)
    alias = tensor.detach()
    assert storage_is_shared(tensor)
    assert storage_is_shared(alias)
