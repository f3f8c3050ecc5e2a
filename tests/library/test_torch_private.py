"""Fails clearly when torch changes a private API that the library uses."""

import inspect

import torch
from torch.multiprocessing import reductions

from devsafe._core import _torch_private


def test_storages_offer_device_handles():
    assert _torch_private.has_handles("cuda")
    assert not _torch_private.has_handles("mps")
    assert hasattr(torch.UntypedStorage, "_release_ipc_counter_cuda")


def test_a_device_handle_has_the_fields_that_are_sent():
    fields = "storage_size_bytes,storage_offset_bytes,ref_counter_handle,ref_counter_offset,event_handle,"
    fields += "event_sync_required,)"
    source = "".join(inspect.getsource(reductions).split())
    assert f"(device,handle,{fields}=storage._share_cuda_()" in source
    assert f"_new_shared_cuda(storage_device,storage_handle,{fields}" in source


def test_allocator_settings_are_text():
    assert isinstance(_torch_private.allocator_settings(), str)
    assert hasattr(torch._C, "_accelerator_getAllocatorSettings") or torch.__version__ < "2.13"
