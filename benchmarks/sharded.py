"""Publishing a 1 GB FSDP2 model from two ranks, against gathering a full state dict and publishing that.

Memory is each rank's growth in private resident memory over a publish, sampled every millisecond: the shards are
there before, and the versions are shared. `--device cuda` needs NCCL, and uses one rank if there is one GPU.
"""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import devsafe
from benchmarks.record import DATA, save

LAYERS, WIDTH, ROUNDS = 60, 2048, 7
AS_FAST, MOST_MIB = 3, 128


def private_bytes() -> int:
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGESIZE")


def peak_during(action: Callable[[], Any]) -> int:
    """The most private memory that any rank holds during `action`, beyond what it held before."""
    samples, done = [private_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(private_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    action()
    done.set()
    sampler.join()
    growth = torch.tensor(max(*samples, private_bytes()) - samples[0])
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    return int(growth)


def seconds(action: Callable[[], Any]) -> float:
    """Until every rank has finished."""
    dist.all_reduce(torch.zeros(1))
    started = time.perf_counter()
    action()
    dist.all_reduce(torch.zeros(1))
    return time.perf_counter() - started


def run_rank(rank: int, size: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    backend = "gloo"
    if options.device == "cuda":
        torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    mesh = dist.init_device_mesh(options.device, (size,))
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device="meta") for _ in range(LAYERS)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=options.device)
    for parameter in model.parameters():
        parameter.detach().to_local().fill_(rank + 1)

    def gather() -> dict[str, Any]:
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))

    publishers: list[devsafe.WeightPublisher] = []

    def start() -> None:
        publishers.append(devsafe.WeightPublisher(model))
        publishers[0].publish()

    peaks = {"devsafe": peak_during(start)}
    ways: dict[str, Callable[[], Any]] = {"devsafe": publishers[0].publish, "gathered": gather}
    if rank == 0:
        publishers.append(devsafe.WeightPublisher(gather))
        ways["gathered"] = publishers[1].publish
    else:
        gather()
    peaks["gathered"] = peak_during(ways["gathered"])
    times = [{name: seconds(way) for name, way in ways.items()} for _ in range(ROUNDS)]
    if rank == 0:
        check(publishers)
        nbytes = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())
        rows = [
            {"method": name, "ranks": size, "bytes": nbytes, "extra_bytes": peaks[name]}
            | {"ms": 1e3 * statistics.median(round_[name] for round_ in times)}
            for name in ways
        ]
        report(rows, options)
    dist.all_reduce(torch.zeros(1))
    for publisher in publishers:
        publisher.close()
    dist.destroy_process_group()


def check(publishers: list[devsafe.WeightPublisher]) -> None:
    ours: dict[str, Any] = {}
    theirs: dict[str, Any] = {}
    for publisher, found in zip(publishers, (ours, theirs), strict=True):
        devsafe.WeightSubscriber(publisher.name, found.update).pull()
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def report(rows: list[dict[str, Any]], options: argparse.Namespace) -> None:
    for row in rows:
        print(f"{row['method']:9} {row['ms']:8.1f} ms  {row['extra_bytes'] / 2**20:7.1f} MiB more in a rank")
    ratio, mib = rows[1]["ms"] / rows[0]["ms"], rows[0]["extra_bytes"] / 2**20
    print(f"{ratio:.1f} times as fast, target {AS_FAST}: {'met' if ratio >= AS_FAST else 'MISSED'}")
    print(f"{mib:.1f} MiB, target at most {MOST_MIB}: {'met' if mib <= MOST_MIB else 'MISSED'}")
    command = f"python -m benchmarks.sharded --device {options.device}"
    out = options.out or DATA / "benchmarks" / "sharded.json"
    save(out, rows, command=command, simulated="devsafe.sim" in sys.modules)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--out")
    options = parser.parse_args()
    size = 2 if options.device == "cpu" else min(2, torch.cuda.device_count())
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (size, f"{folder}/store", options), size)


if __name__ == "__main__":
    main()
