"""The private torch APIs that weight sync relies on. A failure here means that torch has changed."""

import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.hooks import RemovableHandle

from devsafe._core._torch_private import (
    base_of,
    is_wrapper_tensor,
    layout_guard,
    metadata_of,
    module_tables,
    overrides_state_methods,
    set_metadata,
    split_factor,
    state_hooks,
    storage_users,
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
    module = nn.ReLU()
    for count, kind in enumerate(
        ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]
    ):
        assert len(state_hooks(module)) == count
        before = RemovableHandle.next_id
        getattr(module, f"register_{kind}_hook")(lambda *_: None)
        assert len(state_hooks(module)) == count + 1 and RemovableHandle.next_id != before


def test_overrides_can_be_seen():
    assert not any(map(overrides_state_methods, [nn.Linear(1, 1), nn.BatchNorm2d(1), nn.InstanceNorm2d(1)]))
    assert overrides_state_methods(torch.ao.quantization.MinMaxObserver())


def test_a_state_dict_carries_each_modules_version():
    module, seen = nn.BatchNorm1d(1), []
    state = module.state_dict()
    assert metadata_of(state) == {"": {"version": 2}}
    module.register_load_state_dict_pre_hook(
        lambda module, state, prefix, metadata, *_: seen.append(metadata)
    )
    set_metadata(state, {"": {"version": 7}})
    module.load_state_dict(state)
    assert seen == [{"version": 7}]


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
    assert storage_users(tensor.untyped_storage()) == 1
    alias = tensor.detach()
    assert storage_users(tensor.untyped_storage()) == 2
    assert base_of(alias) is alias and base_of(tensor[0]) is tensor
