"""Tells a tensor whose storage has been taken away. Reading one would crash the process."""

import torch
from torch import Tensor

from devsafe._core._torch_private import is_wrapper_tensor, local_tensor
from devsafe._core.tensors._layout import is_strided
from devsafe._core.tensors._shards import is_sharded


def is_freed(tensor: Tensor) -> bool:
    if is_sharded(tensor):
        tensor = local_tensor(tensor)
    if torch.nn.parameter.is_lazy(tensor) or is_wrapper_tensor(tensor):
        return False
    if not is_strided(tensor) or not tensor.numel():
        return False
    last = tensor.storage_offset()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return tensor.untyped_storage().nbytes() < (last + 1) * tensor.itemsize
