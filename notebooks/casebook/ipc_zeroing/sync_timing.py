"""Times weight syncs between two CPU processes: devsafe, and TorchRL's atomic shared-memory scheme."""

import queue
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

import devsafe

_WARM_UP = 3


def _model(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)).requires_grad_(False)


class _TorchRLReceiver:
    """What the scheme needs of a collector. Its thread calls back after each update."""

    def __init__(self, scheme: Any, width: int) -> None:
        self.policy, self.worker_idx = _model(width), 0
        self._weight_update_lock = threading.RLock()
        self._applied: queue.SimpleQueue[float] = queue.SimpleQueue()
        scheme.init_on_receiver(model_id="policy", context=self)
        scheme.connect(worker_idx=0)

    def update_policy_weights_(self, **_: Any) -> None:
        self._applied.put(time.perf_counter())

    def wait(self) -> float:
        return self._applied.get()


class _DevsafeReceiver:
    def __init__(self, name: str, width: int) -> None:
        self.policy = _model(width)
        self._subscriber = devsafe.WeightSubscriber(name, self.policy)

    def wait(self) -> float:
        self._subscriber.pull(timeout=None)
        return time.perf_counter()


def _work(pipe: Connection, tickets: list[tuple[int, Any, str]]) -> None:
    receivers: dict[tuple[int, str], Any] = {}
    for width, scheme, name in tickets:
        receivers[width, "TorchRL"] = _TorchRLReceiver(scheme, width)
        receivers[width, "devsafe"] = _DevsafeReceiver(name, width)
    for width, method, stamp in iter(pipe.recv, None):
        receiver = receivers[width, method]
        pipe.send("waiting")
        applied = receiver.wait()
        assert all(p.view(-1)[-1] == stamp for p in receiver.policy.parameters()), f"{method} is stale"
        pipe.send(applied)


class _Sender:
    def __init__(self, width: int, context: Any) -> None:
        from torchrl.weight_update import SharedMemWeightSyncScheme  # not in the notebook's own process

        self.width, self.model = width, _model(width)
        self.publisher = devsafe.WeightPublisher(self.model)
        self.scheme = SharedMemWeightSyncScheme(atomic=True, sync=False)
        self.scheme.init_on_sender(
            model_id="policy", model=self.model, devices=[torch.device("cpu")], ctx=context
        )
        self.sends = {"TorchRL": lambda: self.scheme.send(self.model), "devsafe": self.publisher.publish}

    def time_one(self, pipe: Connection, method: str, stamp: int) -> float:
        for parameter in self.model.parameters():
            parameter.view(-1)[-1] = stamp
        pipe.send((self.width, method, stamp))
        pipe.recv()
        time.sleep(0.002)  # until the worker is asleep
        started = time.perf_counter()
        self.sends[method]()
        return pipe.recv() - started

    def race(self, pipe: Connection, repeats: int) -> dict[str, float]:
        seconds: dict[str, list[float]] = {method: [] for method in self.sends}
        for stamp, method in enumerate([*self.sends] * (_WARM_UP + repeats)):
            seconds[method].append(self.time_one(pipe, method, stamp))
        best = {method: 1e3 * min(times[_WARM_UP:]) for method, times in seconds.items()}
        return {"bytes": sum(parameter.nbytes for parameter in self.model.parameters()), **best}


def time_syncs(widths: list[int], repeats: int) -> list[dict[str, float]]:
    """For each width of model, the fewest milliseconds from the send until the worker holds the weights."""
    context = torch.multiprocessing.get_context("spawn")
    senders = [_Sender(width, context) for width in dict.fromkeys(widths)]
    ours, theirs = context.Pipe()
    tickets = [(sender.width, sender.scheme, sender.publisher.name) for sender in senders]
    worker = context.Process(target=_work, args=(theirs, tickets), daemon=True)
    worker.start()
    theirs.close()
    for sender in senders:
        sender.scheme.connect()
    rows = [sender.race(ours, repeats) for sender in senders]
    ours.send(None)
    worker.join()
    assert worker.exitcode == 0, f"the worker ended with status {worker.exitcode}"
    for sender in senders:
        sender.publisher.close()
        sender.scheme.shutdown()
    return rows
