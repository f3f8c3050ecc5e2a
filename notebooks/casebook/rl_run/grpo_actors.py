"""Long-lived Ray actors that host one GRPO job after another.

A new actor spends longer importing transformers than a whole job spends training. So each GPU gets one
`Host`, and a job's Trainer or Rollout is built inside it, from the script's own source.
"""

import contextlib
import functools
import gc
import importlib.util
from collections import Counter
from types import ModuleType, SimpleNamespace
from typing import Any

from devsafe import sanitizer


@functools.cache
def script(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("job", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Host:
    def __init__(self) -> None:
        gc.freeze()  # `clear` collects, and need not search these modules
        self.guests: dict[str, Any] = {}
        self.check = contextlib.ExitStack()

    def gpu(self) -> str:
        import ray

        ids = ray.get_runtime_context().get_accelerator_ids()
        return (ids["GPU"] or ids["NPU"])[0]

    def build(self, path: str, role: str, *args: Any) -> Counter[str]:
        """Build the script's class `role`, and give the most bytes that this took on each physical GPU."""
        import torch

        backend = torch.get_device_module()
        before = {index: backend.memory_allocated(index) for index in range(backend.device_count())}
        for index in before:
            backend.reset_peak_memory_stats(index)
        self.guests[path] = getattr(script(path), role)(*args)
        return Counter(
            {
                str(backend.get_device_properties(index).uuid): backend.max_memory_allocated(index) - held
                for index, held in before.items()
            }
        )

    def call(self, path: str, method: str, *args: Any) -> Any:
        return getattr(self.guests[path], method)(*args)

    def join_check(self, check: str) -> None:
        """Report to the controller's sanitizer, which by itself follows only processes that it starts."""
        self.check.enter_context(sanitizer.join(check))

    def clear(self) -> None:
        """Forget the job, and go back to GPU 0 as a new process would."""
        import torch

        self.guests.clear()
        self.check.close()
        gc.collect()
        torch.accelerator.set_device_index(0)


class Guest:
    """Stands for the handle of an actor: `guest.update.remote(batch)` reaches the object inside a Host."""

    def __init__(self, host: Any, path: str) -> None:
        self.host, self.path = host, path

    def __getattr__(self, method: str) -> SimpleNamespace:
        return SimpleNamespace(remote=functools.partial(self.host.call.remote, self.path, method))
