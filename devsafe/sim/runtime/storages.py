"""Raw device storages, which `torch.load` and `deepcopy` make. torch's own code for them calls the vendor."""

from typing import Any

import torch

from devsafe.sim.kernels import DISPATCH_KEYS
from devsafe.sim.runtime.driver import unobserved

_inductor = torch.library.Library("inductor", "IMPL")


def install(backend: str) -> None:
    storage_type: Any = torch.UntypedStorage
    base: Any = torch._C.StorageBase

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != backend:
            return base.__new__(cls, *args, **kwargs)
        with unobserved():
            if args and not isinstance(args[0], int):
                return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
            return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
        if storage.device.type != backend:
            return base.resize_(storage, nbytes)
        if backend == "mps":
            raise RuntimeError("UntypedStorage.resize_: got unexpected device type mps")
        with unobserved():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            torch.ops.devsafe_sim.resize_storage(whole, nbytes)
        return storage

    storage_type.__new__ = staticmethod(new)
    storage_type.resize_ = resize

    def resize_in_graph(tensor: torch.Tensor, nbytes: int) -> None:
        resize(tensor.untyped_storage(), nbytes)

    _inductor.impl("resize_storage_bytes_", resize_in_graph, DISPATCH_KEYS[backend], allow_override=True)
