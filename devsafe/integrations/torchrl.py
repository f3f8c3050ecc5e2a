"""Weight sync for TorchRL's multi-process collectors. Needs TorchRL."""

import contextlib
import io
import threading
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import MultiCollector
from torchrl.weight_update import WeightSyncScheme

import devsafe

__all__ = ["WeightScheme"]


class WeightScheme(WeightSyncScheme):
    """Send a policy's weights to the workers of a TorchRL collector, in place of TorchRL's own CUDA IPC.

    Give a new one to each `MultiSyncCollector` or `MultiAsyncCollector`, and for each model. The collector's
    `update_policy_weights_()` then returns once the workers hold the weights.

    Raises:
        TypeError: from the collector's constructor, if it has no worker processes.
        DevsafeError: from the collector, if the scheme is used twice or a worker fails to take an update.

    Example:
        >>> from functools import partial
        >>> import torch
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.collectors import MultiSyncCollector
        >>> from torchrl.envs import GymEnv
        >>> from devsafe.integrations.torchrl import WeightScheme
        >>> network = torch.nn.Linear(3, 1).requires_grad_(False)
        >>> collector = MultiSyncCollector(
        ...     [partial(GymEnv, "Pendulum-v1")],
        ...     TensorDictModule(network, ["observation"], ["action"]),
        ...     weight_sync_schemes={"policy": WeightScheme()},
        ...     frames_per_batch=2,
        ... )
        >>> _ = network.weight.zero_(), network.bias.fill_(0.5)  # a training step
        >>> collector.update_policy_weights_()
        >>> collector.next()["action"].flatten().tolist()
        [0.5, 0.5]
        >>> collector.shutdown()
    """

    model: Any
    model_id: str | None

    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[str, Any] = {}  # the trainer's source, or a worker's target
        self._order: tuple[str, int, set[str]] | None = None  # the latest publisher, version and keys
        self._publisher: devsafe.WeightPublisher | None = None
        self._subscribers: dict[str, devsafe.WeightSubscriber] = {}  # at most one, by its publisher's name
        self._pipes: list[Any] = []  # for each worker, the trainer's end and its own
        self._devices: list[Any] = []  # for each worker, its policy_device and env_device

    def _init_on_sender_impl(self, *, model_id: str, context: Any = None, ctx: Any = None) -> None:
        if not isinstance(context, MultiCollector):
            raise TypeError("WeightScheme needs a MultiSyncCollector or a MultiAsyncCollector.")
        if self.model_id is not None:
            raise devsafe.DevsafeError("A WeightScheme serves one model of one collector. Make a new one.")
        self.model_id, self.context = model_id, context
        self._pipes = [ctx.Pipe() for _ in range(context.num_workers)]
        self._devices = list(zip(context.policy_device, context.env_device, strict=True))
        # TorchRL never shuts a scheme down, but however a collector ends, it closes this queue.
        on_close = contextlib.ExitStack()
        on_close.callback(self.shutdown)
        on_close.callback(context.queue_out.close)
        context.queue_out.close = on_close.close
        if (model := getattr(self, "model", None)) is None:
            return
        self._publish(model)
        if model_id == "policy" and not any(context.policy_factory):
            # TorchRL would send a spec's bounds, or any other plain tensor in the policy, by CUDA IPC.
            context.policy_factory = _factories(model, context.policy_device)

    def send(self, weights: Any = None, worker_ids: int | list[int] | None = None) -> None:
        if not self._pipes:
            raise devsafe.DevsafeError("This WeightScheme has no running collector. Make a new one of each.")
        if weights is None and (weights := getattr(self, "model", None)) is None:
            raise devsafe.DevsafeError(
                f"Only the workers have a {self.model_id!r}. Pass the weights to update_policy_weights_(), "
                "or give the collector the trainer's policy as well as policy_factory."
            )
        workers = _workers(worker_ids, len(self._pipes))
        self._publish(weights)
        for worker in workers:
            self._pipes[worker][0].send(self._order)
        if failures := list(filter(None, map(self._await_answer, workers))):
            raise devsafe.DevsafeError("\n".join(failures))

    def _publish(self, weights: Any) -> None:
        self._tensors.clear()
        self._tensors.update(_entries(weights))
        version = None
        if self._publisher:
            # A state dict and a TensorDict of one module can differ in their keys and ties.
            with contextlib.suppress(devsafe.WeightMismatchError):
                version = self._publisher.publish()
        if self._publisher is None or version is None:
            self._close_publisher()
            self._publisher = devsafe.WeightPublisher(self._tensors.copy)
            version = self._publisher.publish()
        self._order = self._publisher.name, version, set(self._tensors)
        self._tensors.clear()

    def _await_answer(self, worker: int) -> str | None:
        """What went wrong in the worker, if anything."""
        pipe, process = self._pipes[worker][0], self.context.procs[worker]
        while process.is_alive():
            if pipe.poll(0.1):
                order, failure = pipe.recv()
                if order == self._order:  # An update that was interrupted leaves its answer behind.
                    return failure
        return f"Worker {worker} has ended with exit code {process.exitcode}. Make a new collector."

    def _init_on_receiver_impl(self, model_id: str, context: Any = None, **given: Any) -> None:
        self.model_id, self.context, self.model = model_id, context, given.get("model")

    def _setup_connection_and_weights_on_receiver_impl(self, *, worker_idx: int) -> None:
        # TorchRL waits for the current GPU alone, so on any other it would read unfinished downloads.
        for device in self._devices[worker_idx]:
            if device and device.type in ("cuda", "npu") and device.index is not None:
                torch.accelerator.set_device_index(device.index)
        if self._order:
            self._pull(*self._order)
        threading.Thread(target=self._serve, args=(worker_idx,), daemon=True).start()

    def _serve(self, worker: int) -> None:
        pipe = self._pipes[worker][1]
        with contextlib.suppress(EOFError, OSError):  # The trainer has gone.
            while order := pipe.recv():
                failure = None
                try:
                    with self.context._weight_update_lock:  # Held during each call of the policy.
                        self._pull(*order)
                        # With nothing to copy, this drops the policy's caches and advances its version.
                        self.context.update_policy_weights_(TensorDict(), model_id=self.model_id)
                except Exception as error:
                    failure = f"Worker {worker} did not take the weights. {type(error).__name__}: {error}"
                pipe.send((order, failure))

    def _pull(self, name: str, version: int, keys: set[str]) -> None:
        # The model is read each time, since TorchRL may have replaced it by a copy on policy_device.
        self._tensors.clear()
        for key, value in _entries(self.model).items():
            if isinstance(value, nn.Parameter):
                self._tensors[key] = value
            elif key in keys:
                # An alias of its own shows the subscriber that the entry still follows the model.
                self._tensors[key] = value.detach() if isinstance(value, torch.Tensor) else value
        if name not in self._subscribers:
            self._subscribers = {name: devsafe.WeightSubscriber(name, self._tensors, cast=True)}
        self._subscribers[name].pull(timeout=None, at_least=version)
        for key, module in _with_extra_state(self.model).items():
            if key in keys:
                module.set_extra_state(self._tensors[key])

    def _setup_connection_and_weights_on_sender_impl(self, **_: Any) -> None:
        # Otherwise a second collector would skip the call that refuses it, and pickle the policy.
        self._initialized_on_sender = False

    def create_transport(self, **_: Any) -> NoReturn:
        raise NotImplementedError("WeightScheme has no transport objects.")

    def _close_publisher(self) -> None:
        if self._publisher:
            self._publisher.close()
        self._publisher = None

    def shutdown(self) -> None:
        self._close_publisher()
        self._pipes = []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_publisher": None}


def _entries(weights: Any) -> dict[str, Any]:
    if isinstance(weights, TensorDictBase):
        return dict(weights.flatten_keys(".").items())
    if isinstance(weights, nn.Module):
        # Like TorchRL's own schemes, and unlike state_dict(), this includes non-persistent buffers.
        entries: dict[str, Any] = dict(weights.named_parameters(remove_duplicate=False))
        entries.update(weights.named_buffers(remove_duplicate=False))
        return entries | {key: module.get_extra_state() for key, module in _with_extra_state(weights).items()}
    if isinstance(weights, Mapping) and all(isinstance(key, str) for key in weights):
        return dict(weights)
    raise TypeError(
        f"Expected a module, a TensorDict or a state dict, not this {type(weights).__name__}. "
        "To give workers different weights, update each with worker_ids=."
    )


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{prefix}._extra_state".lstrip("."): module
        for prefix, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def _workers(worker_ids: Any, count: int) -> list[int]:
    if worker_ids is None:
        return list(range(count))
    if not isinstance(worker_ids, list | tuple | range):
        worker_ids = [worker_ids]
    if not all(worker in range(count) for worker in worker_ids):
        raise ValueError(f"worker_ids is {worker_ids}. It takes workers' numbers, from 0 to {count - 1}.")
    return sorted(set(worker_ids))


def _factories(policy: nn.Module, devices: list[torch.device | None]) -> list[Any]:
    """For each worker, a function that rebuilds the policy from plain bytes, off the trainer's GPU."""
    saved = io.BytesIO()
    torch.save(policy, saved)
    gpus = {str(x.device) for x in chain(policy.parameters(), policy.buffers())} - {"cpu"}
    places = [{gpu: str(device or gpu) for gpu in gpus} for device in devices]
    saved.seek(0)
    return [partial(torch.load, saved, map_location=place, weights_only=False) for place in places]
