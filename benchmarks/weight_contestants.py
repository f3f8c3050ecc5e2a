"""The models and the ways of syncing them that benchmarks.weights compares.

A contestant is made in the trainer. Its `ticket(index)` goes to a worker, where `join` turns it into a
function that blocks until the worker's model holds the next version, and returns that moment.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import devsafe

Receive = Callable[[], float]


def build(name: str, device: str, *, pretrained: bool = False) -> nn.Module:
    if name == "100 KB MLP":
        layers = [nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 8)]
        return nn.Sequential(*layers).to(device)
    if name == "2,000 small tensors":
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(1000))).to(device)
    if name == "16 large layers":
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))).to(device)
    from transformers import GPT2Config, GPT2LMHeadModel

    if pretrained:
        return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    # Random initialisation would take longer than the benchmark.
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    model.to_empty(device=device)
    model.lm_head.weight = model.transformer.wte.weight
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    return model


def now(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


class Devsafe:
    copy, transport = True, "host"

    def __init__(self, model: nn.Module, workers: int, context: Any) -> None:
        self.publisher = devsafe.WeightPublisher(model, transport=self.transport)
        self.send, self.close = self.publisher.publish, self.publisher.close

    def ticket(self, index: int) -> Any:
        return self.publisher.name

    @classmethod
    def join(cls, name: str, model: nn.Module, device: str) -> Receive:
        subscriber = devsafe.WeightSubscriber(name, model, copy=cls.copy)

        def receive() -> float:
            subscriber.pull(timeout=None)
            return now(device)

        return receive


class DevsafeWithoutCopy(Devsafe):
    copy = False


class DevsafeByIpc(Devsafe):
    transport = "ipc"


class DevsafeToAFunction(Devsafe):
    """As an engine's `load_weights` takes them."""

    @classmethod
    def join(cls, name: str, model: nn.Module, device: str) -> Receive:
        parameters = {key: parameter.detach() for key, parameter in model.named_parameters()}

        def load_weights(weights: Any) -> None:
            for key, tensor in weights:
                if key in parameters:
                    parameters[key].copy_(tensor)

        return super().join(name, load_weights, device)


class BareIpc:
    """The least that a sync on one GPU can do: into tensors shared by torch's own CUDA IPC, and out again."""

    def __init__(self, model: nn.Module, workers: int, context: Any) -> None:
        self.source = [parameter.detach() for parameter in model.parameters()]
        self.shared = [tensor.clone() for tensor in self.source]
        self.bells = [context.Semaphore(0) for _ in range(workers)]

    def ticket(self, index: int) -> Any:
        return self.shared, self.bells[index]

    def send(self) -> None:
        torch._foreach_copy_(self.shared, self.source)
        torch.accelerator.synchronize()
        for bell in self.bells:
            bell.release()

    @staticmethod
    def join(ticket: Any, model: nn.Module, device: str) -> Receive:
        (shared, bell), target = ticket, [parameter.detach() for parameter in model.parameters()]

        def receive() -> float:
            bell.acquire()
            torch._foreach_copy_(target, shared)
            return now(device)

        return receive


class TorchRL:
    def __init__(self, model: nn.Module, workers: int, context: Any) -> None:
        from torchrl.weight_update import SharedMemWeightSyncScheme

        self.model, self.scheme = model, SharedMemWeightSyncScheme(atomic=True, sync=False)
        devices = [next(model.parameters()).device] * workers
        self.scheme.init_on_sender(model_id="policy", model=model, devices=devices, ctx=context)
        self.connect, self.close = self.scheme.connect, self.scheme.shutdown

    def ticket(self, index: int) -> Any:
        return self.scheme, index

    def send(self) -> None:
        self.scheme.send(self.model)

    @staticmethod
    def join(ticket: Any, model: nn.Module, device: str) -> Receive:
        scheme, index = ticket
        collector = _Collector(scheme, model, index, device)
        scheme.init_on_receiver(model_id="policy", context=collector)
        scheme.connect(worker_idx=index)
        return collector.receive


class _Collector:
    """What TorchRL's scheme needs of a collector. Its thread calls back right after each update."""

    def __init__(self, scheme: Any, policy: nn.Module, index: int, device: str) -> None:
        self.scheme, self.policy, self.worker_idx, self.device = scheme, policy, index, device
        self._weight_update_lock = threading.RLock()
        self.applied: queue.SimpleQueue[float] = queue.SimpleQueue()

    def update_policy_weights_(self, **_: Any) -> None:
        self.applied.put(now(self.device))

    def receive(self) -> float:
        return self.applied.get()


class Queue:
    def __init__(self, model: nn.Module, workers: int, context: Any) -> None:
        self.model, self.queues = model, [context.Queue() for _ in range(workers)]

    def ticket(self, index: int) -> Any:
        return self.queues[index]

    def send(self) -> None:
        # Through the host, like the others.
        state = {key: value.to("cpu", copy=True) for key, value in self.model.state_dict().items()}
        for mailbox in self.queues:
            mailbox.put(state)

    @staticmethod
    def join(mailbox: Any, model: nn.Module, device: str) -> Receive:
        def receive() -> float:
            state = mailbox.get()
            model.load_state_dict(state)
            return now(device)

        return receive


class SharedTensorDict:
    def __init__(self, model: nn.Module, workers: int, context: Any) -> None:
        from tensordict import TensorDict

        self.source = TensorDict.from_module(model).data
        self.buffer = self.source.clone().share_memory_()
        self.bells = [context.Semaphore(0) for _ in range(workers)]

    def ticket(self, index: int) -> Any:
        return self.buffer, self.bells[index]

    def send(self) -> None:
        self.buffer.update_(self.source)
        for bell in self.bells:
            bell.release()

    @staticmethod
    def join(ticket: Any, model: nn.Module, device: str) -> Receive:
        from tensordict import TensorDict

        (buffer, bell), target = ticket, TensorDict.from_module(model).data

        def receive() -> float:
            bell.acquire()
            target.update_(buffer)
            return now(device)

        return receive


ON_CPU = {
    "devsafe": Devsafe,
    "devsafe copy=False": DevsafeWithoutCopy,
    "TorchRL": TorchRL,
    "TensorDict": SharedTensorDict,
    "Queue": Queue,
}
ON_CARD = {
    "devsafe": Devsafe,
    "devsafe function": DevsafeToAFunction,
    "devsafe ipc": DevsafeByIpc,
    "bare IPC": BareIpc,
    "Queue": Queue,
}
