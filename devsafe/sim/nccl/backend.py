"""Gives torch.distributed the vendor's backend: NCCL for `cuda`, HCCL for `npu`. A Mac has only gloo."""

import copy
import os
import sys
import threading
import zlib
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native_c10d
from torch.distributed import constants, distributed_c10d

from devsafe._tools.inherit import when_imported
from devsafe.sim.nccl.calls import Calls
from devsafe.sim.nccl.group import Group
from devsafe.sim.patching import refusal
from devsafe.sim.runtime.driver import Driver, unobserved

_TIMEOUT = timedelta(minutes=10)
_PATIENCE_AT_EXIT = 10.0
_NativeBackend: Any = native_c10d.Backend


class Options(_NativeBackend.Options):
    """ProcessGroupNCCL.Options. The settings tune speed, so they are taken and have no effect."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__("nccl", _TIMEOUT)
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()
        self.split_from, self.split_color = None, 0

    def __deepcopy__(self, memo: object = None) -> "Options":
        twin = Options(self.is_high_priority_stream)
        twin.config = copy.copy(self.config)
        twin._timeout, twin.group_name = self._timeout, self.group_name
        twin.global_ranks_in_group = self.global_ranks_in_group
        return twin

    __copy__ = __deepcopy__


class Backends:
    """The native backends of this process, each with the group that does its work."""

    def __init__(self, driver: Driver, name: str) -> None:
        self._driver, self.name = driver, name
        self._groups: dict[int, Group] = {}
        self._addresses: dict[Any, int] = {}  # this keeps each backend, and so its address, alive
        driver.operators.define("tell_group(int group, str method, Any[] arguments) -> int[]")
        driver.operators.impl("tell_group", self._tell, "CPU")
        # Unlike atexit, this also runs in multiprocessing's forked children.
        threading._register_atexit(self._exit)  # type: ignore[attr-defined]
        os.register_at_fork(after_in_child=self._groups.clear)

    def make(self, store: Any, rank: int, size: int, options: Any = None) -> Any:
        if not isinstance(options, Options):
            timeout, options = options, Options()
            options._timeout = timeout or _TIMEOUT
        holder = dist.ProcessGroup(store, rank, size)
        with unobserved():
            address = torch.ops.devsafe_sim.new_backend(holder.boxed(), self.name)
        backend = holder._get_backend(torch.device(self._driver.backend))
        self._groups[address] = Group(self._driver, store, rank, size, options, self._groups)
        self._addresses[backend] = address
        return backend

    def attribute(self, backend: Any, name: str) -> Any:
        """What ProcessGroupNCCL has beyond torch's plain Backend."""
        group = self._groups.get(self._addresses.get(backend, 0))
        extras = {
            "options": group and group.options,
            "uid": self._addresses.get(backend),
            "perform_nocolor_split": lambda device: None,
            "comm_split_count": lambda: 0,
            "_is_initialized": lambda: bool(group and group.lanes),
            "_set_default_timeout": lambda timeout: backend.set_timeout(timeout),
            "_add_ephemeral_timeout": lambda timeout: None,
            "_group_start": lambda: None,
            "_group_end": lambda: None,
        }
        if group is None or name not in extras:
            raise AttributeError(f"{type(backend).__name__!r} object has no attribute {name!r}")
        return extras[name]

    def _tell(self, address: int, method: str, arguments: list[Any]) -> list[int]:
        group = self._groups.get(address)
        with unobserved():
            if method in ("shutdown", "abort"):
                return self._end(address, finish=method == "shutdown")
            if group is None and method == "wait":
                return [False]
            if group is None:
                raise dist.DistBackendError(
                    "NCCL communicator was aborted: its group has been destroyed, or belongs to the parent process."
                )
            if method == "split":
                return self._split(group, *arguments)
            if hasattr(Calls, method):
                return group.launch(method, *arguments)
            return [int(number) for number in getattr(group, method)(*arguments) or ()]

    def _split(self, parent: Group, ranks: list[int], name: str, milliseconds: int) -> list[int]:
        if not ranks:  # torch 2.16 asks this, and would take "no member" for an answer and skip every call.
            remedy = "Set the default group's bound_device_id to None while making it"
            refusal("A second world that is split from the default group", remedy)()
        if parent.rank not in ranks:
            return [0]
        options = copy.copy(parent.options)
        world = parent.options.global_ranks_in_group or range(parent.size)
        options.global_ranks_in_group = [world[rank] for rank in ranks]
        options._timeout, options.group_name = timedelta(milliseconds=milliseconds), name
        child = self.make(dist.PrefixStore(name, parent.store), ranks.index(parent.rank), len(ranks), options)
        return [self._addresses[child]]

    def _end(self, address: int, finish: bool, seconds: float | None = None) -> list[int]:
        if group := self._groups.get(address):
            try:
                if finish:
                    group.finish(seconds)
            finally:
                group.close()
                del self._groups[address]
        return []

    def _exit(self) -> None:
        for address in list(self._groups):
            self._end(address, finish=True, seconds=_PATIENCE_AT_EXIT)


def install(driver: Driver) -> None:
    if not dist.is_available():
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if driver.backend not in dist.Backend.backend_capability["gloo"]:
        dist.Backend.backend_capability["gloo"].append(driver.backend)
    vars(distributed_c10d)["_NCCL_AVAILABLE"] = driver.backend == "cuda"
    if torch.__version__ < "2.13":
        when_imported("torch.distributed.pipelining.stage", _match_pipeline_greetings)
    if driver.backend == "cuda":
        _install_nccl(Backends(driver, "nccl"))
    elif driver.backend == "npu":
        _install_hccl(Backends(driver, "hccl"))
    else:
        dist.Backend.default_device_backend_map[driver.backend] = "gloo"


def _backend_class(backends: Backends) -> Any:
    """To Python a native backend is a plain Backend, so this class makes one, and knows one by its name."""

    class Kind(type):
        def __call__(
            cls,
            store: Any,
            rank: int,
            size: int,
            options: Any = None,
            device: Any = None,
            timeout: Any = None,
        ) -> Any:
            """torch also binds the backend to `device`, and the native code reads it from there."""
            return backends.make(store, rank, size, options or timeout)

        def __instancecheck__(cls, backend: Any) -> bool:
            return isinstance(backend, _NativeBackend) and backend.name() == backends.name

    _NativeBackend.__getattr__ = lambda backend, name: backends.attribute(backend, name)
    policies = {"NCCL_CTA_POLICY_DEFAULT": 0, "NCCL_CTA_POLICY_EFFICIENCY": 1, "NCCL_CTA_POLICY_ZERO": 2}
    members = {"Options": Options, "NCCLConfig": SimpleNamespace, **policies}
    return Kind(f"ProcessGroup{backends.name.upper()}", (), members)


def _install_nccl(backends: Backends) -> None:
    kind = _backend_class(backends)
    for module in (native_c10d, distributed_c10d, dist):
        vars(module)["ProcessGroupNCCL"] = kind
    vars(distributed_c10d).update(ProcessGroupNCCL2=kind, ProcessGroupNCCLLazy=kind)
    vars(distributed_c10d)["default_pg_nccl_timeout"] = _TIMEOUT
    vars(native_c10d)["_hash_tensors"] = _digest
    vars(constants)["default_pg_nccl_timeout"] = vars(native_c10d)["_DEFAULT_PG_NCCL_TIMEOUT"] = _TIMEOUT


def _digest(tensors: list[torch.Tensor]) -> int:
    """Of an object's pickle, which TORCH_DISTRIBUTED_DEBUG=DETAIL logs."""
    return zlib.crc32(b"".join(bytes(tensor.tolist()) for tensor in tensors))


def _match_pipeline_greetings() -> None:
    """Older releases greet the next stage with an int64 that it takes as a float32. NCCL lets so little pass."""
    stage = sys.modules["torch.distributed.pipelining.stage"].PipelineStage
    greetings = stage._get_init_p2p_neighbors_ops

    def matching(self: Any, *args: Any, **kwargs: Any) -> Any:
        operations = greetings(self, *args, **kwargs)
        for operation in operations:
            operation.tensor = operation.tensor.float()
        return operations

    stage._get_init_p2p_neighbors_ops = matching


def _install_hccl(backends: Backends) -> None:
    def make(group: Any, options: Options | None) -> Any:
        options = options or Options()
        options._timeout, options.global_ranks_in_group = group.timeout, group.global_ranks_in_group
        return backends.make(group.store, group.group_rank, group.group_size, options)

    dist.Backend.register_backend("hccl", make, extended_api=True, devices=["npu"])
    dist.Backend.default_device_backend_map["npu"] = "hccl"
    vars(dist).update(is_hccl_available=lambda: True, ProcessGroupHCCL=_backend_class(backends))
