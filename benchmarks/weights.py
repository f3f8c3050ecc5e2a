"""Milliseconds from the start of a publish until every idle worker's model holds the new weights.

The contestants take turns, each process has one torch thread, and every delivery is checked. devsafe copies large
models on threads of its own, as it does under any launcher; `taskset -c 0` leaves it one. `--device cuda`
puts both sides on one GPU, and compares with a Queue, a bare pinned download and upload, and torch's bare IPC.
"""

import argparse
import ctypes
import os
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.record import DATA, save
from benchmarks.weight_contestants import ON_CARD, ON_CPU, build, now
from devsafe._ipc._regions import find
from devsafe._weights._channel import stem_of

ROUNDS = {"100 KB MLP": 100, "2,000 small tensors": 15, "distilgpt2": 9, "16 large layers": 9}
WARM_UP = 2
# A Queue takes seconds where the others take milliseconds, so it sits out the later rounds.
QUEUE_ROUNDS = 3
# Model, numerator, denominator, and the bounds of their ratio with one worker.
TARGETS = [
    ("100 KB MLP", "TorchRL", "devsafe", ">=", 2.5),
    ("2,000 small tensors", "TorchRL", "devsafe", ">=", 10.0),
    ("distilgpt2", "TorchRL", "devsafe", ">=", 1.4),
    ("distilgpt2", "devsafe", "memcpy", "<=", 3.0),
    ("distilgpt2", "devsafe copy=False", "memcpy", "<=", 1.6),
    ("16 large layers", "TorchRL", "devsafe", ">=", 1.2),
    ("distilgpt2", "devsafe", "pinned round trip", "<=", 1.5),
    ("distilgpt2", "devsafe function", "pinned round trip", "<=", 1.5),
    ("distilgpt2", "devsafe ipc", "bare IPC", "<=", 1.25),
]
SMALL_TENSORS_ON_A_CARD_MS = 8


def stamp(model: nn.Module, number: int) -> None:
    for parameter in model.parameters():
        parameter.detach().view(-1)[-1] = number


def work(pipe: Any, name: str, device: str, tickets: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    shared = build(name, device)
    # These two give the model other memory, so each needs a model of its own.
    models = {
        key: build(name, device) if key in ("TorchRL", "devsafe copy=False") else shared for key in tickets
    }
    receivers = {
        key: (ON_CPU | ON_CARD)[key].join(ticket, models[key], device) for key, ticket in tickets.items()
    }
    while turn := pipe.recv():
        key, number = turn
        pipe.send("waiting")
        pipe.send(receivers[key]())
        pipe.recv()  # Checking must not take a core from a worker that is still copying.
        started = now(device)
        for parameter in models[key].parameters():
            parameter.detach().sum()
        first_read = now(device) - started
        assert all(p.detach().view(-1)[-1] == number for p in models[key].parameters()), f"{key} is stale"
        pipe.send(first_read)


def floor(nbytes: int, device: str) -> Callable[[], Any]:
    """One bare pass over the bytes: a memcpy, or a pinned download and upload."""
    source = torch.ones(nbytes, dtype=torch.uint8, device=device)
    if device == "cpu":
        shared = torch.ones_like(source).share_memory_()
        return lambda: ctypes.memmove(shared.data_ptr(), source.data_ptr(), nbytes)
    pinned = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)
    return lambda: source.copy_(pinned.copy_(source))


def take_turn(key: str, send: Callable[[], Any], pipes: list[Any], number: int) -> dict[str, float]:
    for pipe in pipes:
        pipe.send((key, number))
    for pipe in pipes:
        pipe.recv()
    time.sleep(0.002)  # Until the workers are asleep.
    processor, started = time.thread_time(), time.perf_counter()
    send()
    sent, processor = time.perf_counter(), time.thread_time() - processor
    applied = max(pipe.recv() for pipe in pipes)
    first_reads = []
    for pipe in pipes:
        pipe.send("check")
        first_reads.append(pipe.recv())
    return {
        "ms": applied - started,
        "publish_ms": sent - started,
        "publish_cpu_ms": processor,
        "first_read_ms": statistics.median(first_reads),
    }


def race(name: str, model: nn.Module, workers: int, device: str, context: Any) -> list[dict[str, Any]]:
    kinds = ON_CPU if device == "cpu" else ON_CARD
    senders = {key: kind(model, workers, context) for key, kind in kinds.items()}
    pipes, processes = [], []
    for index in range(workers):
        ours, theirs = context.Pipe()
        tickets = {key: sender.ticket(index) for key, sender in senders.items()}
        processes.append(context.Process(target=work, args=(theirs, name, device, tickets), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    if "TorchRL" in senders:
        senders["TorchRL"].connect()
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    bare, samples, number = floor(nbytes, device), defaultdict(list), 0
    for round_ in range(WARM_UP + ROUNDS[name]):
        for key, sender in senders.items():
            if key != "Queue" or name == "100 KB MLP" or round_ < WARM_UP + QUEUE_ROUNDS:
                number += 1
                stamp(model, number)
                samples[key].append(take_turn(key, sender.send, pipes, number))
        started = now(device)
        bare()
        samples["memcpy" if device == "cpu" else "pinned round trip"].append({"ms": now(device) - started})
    rows = [
        {"model": name, "workers": workers, "method": key, "bytes": nbytes}
        | {field: 1e3 * statistics.median(turn[field] for turn in turns[WARM_UP:]) for field in turns[0]}
        for key, turns in samples.items()
    ]
    for row in rows:
        if row["method"] in ("devsafe", "devsafe copy=False"):
            row["shared_bytes"] = shared_bytes(senders[row["method"]].publisher.name)
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
    for sender in senders.values():
        getattr(sender, "close", lambda: None)()
    return rows


def shared_bytes(name: str) -> int:
    head = Path(find(stem_of(name))[0])
    return sum(file.stat().st_size for file in head.parent.glob(head.name + "*"))


def report(row: dict[str, Any]) -> None:
    line = f"{row['model']:20} {row['workers']} worker(s)  {row['method']:19} {row['ms']:9.3f} ms"
    if "publish_ms" in row:
        line += f"  publish {row['publish_ms']:8.3f} (CPU {row['publish_cpu_ms']:8.3f})"
        line += f"  first read {row['first_read_ms']:7.2f}"
    if "shared_bytes" in row:
        line += f"  shared {row['shared_bytes'] / row['bytes']:.3f}x"
    print(line, flush=True)


def judge(rows: list[dict[str, Any]]) -> None:
    ms = {(row["model"], row["method"]): row["ms"] for row in rows if row["workers"] == 1}
    for name, above, below, relation, bound in TARGETS:
        if (name, above) in ms and (name, below) in ms:
            ratio = ms[name, above] / ms[name, below]
            verdict = "met" if (ratio >= bound if relation == ">=" else ratio <= bound) else "MISSED"
            print(f"{name}: {above} / {below} = {ratio:.2f}, target {relation} {bound}: {verdict}")
    if ("2,000 small tensors", "pinned round trip") in ms:
        taken = ms["2,000 small tensors", "devsafe"]
        verdict = "met" if taken < SMALL_TENSORS_ON_A_CARD_MS else "MISSED"
        print(f"2,000 small tensors: {taken:.1f} ms, target under {SMALL_TENSORS_ON_A_CARD_MS}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", default=list(ROUNDS), choices=list(ROUNDS))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--out")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    # The other contestants need a descriptor or two for each tensor.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    context = torch.multiprocessing.get_context("spawn")
    rows = []
    for name in options.models:
        model = build(name, options.device, pretrained=on_cpu)
        for workers in options.workers:
            for row in race(name, model, workers, options.device, context):
                report(row)
                rows.append(row)
    judge(rows)
    out = options.out or DATA / "benchmarks" / ("weights.json" if on_cpu else "weights_cuda.json")
    command = "python -m benchmarks.weights" + ("" if on_cpu else " --device cuda")
    save(out, rows, command=command, simulated="devsafe.sim" in sys.modules)


if __name__ == "__main__":
    main()
