"""A default `share` through a queue, against the batch's pickled bytes through the same queue.

The time runs from before the sender packs the batch until the receiver holds its tensors. They take turns.
"""

import multiprocessing
import pickle
import statistics
import time
from typing import Any

import torch

import devsafe
from benchmarks.record import DATA, save

ROUNDS = {1: 200, 64: 15}  # by the batch's size in MiB
TENSORS, TARGET = 8, 1.2
PACK = {"share": devsafe.share, "pickled bytes": pickle.dumps}


def receive(queue: Any, answers: Any) -> None:
    torch.set_num_threads(1)
    for message in iter(queue.get, None):
        batch = pickle.loads(message) if isinstance(message, bytes) else message.open()
        answers.send((time.perf_counter(), [tensor[-1].item() for tensor in batch.values()]))
        del message, batch


def main() -> None:
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    queue, (ours, theirs) = context.Queue(), context.Pipe()
    receiver = context.Process(target=receive, args=(queue, theirs), daemon=True)
    receiver.start()
    rows = []
    for mebibytes, rounds in ROUNDS.items():
        batch = {str(key): torch.rand(mebibytes * 2**18 // TENSORS) for key in range(TENSORS)}
        seconds: dict[str, list[float]] = {method: [] for method in PACK}
        for _ in range(rounds):
            for method, pack in PACK.items():
                started = time.perf_counter()
                queue.put(pack(batch))
                opened, last_values = ours.recv()
                assert last_values == [tensor[-1].item() for tensor in batch.values()]
                seconds[method].append(opened - started)
        ms = {method: 1e3 * statistics.median(samples) for method, samples in seconds.items()}
        rows += [{"mebibytes": mebibytes, "method": method, "ms": taken} for method, taken in ms.items()]
        ratio = ms["share"] / ms["pickled bytes"]
        verdict = "met" if ratio <= TARGET else "MISSED"
        print(
            f"{mebibytes} MiB: {ms['share']:.2f} ms, {ratio:.2f} of pickled bytes, target {TARGET}: {verdict}"
        )
    queue.put(None)
    receiver.join()
    save(DATA / "benchmarks/share.json", rows, command="python -m benchmarks.share")


if __name__ == "__main__":
    main()
