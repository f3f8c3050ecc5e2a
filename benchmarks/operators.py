"""The host time that the sanitizer adds to each operator, beside the least that any dispatch mode adds."""

import argparse
import contextlib
import time
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

import devsafe
from benchmarks import record
from benchmarks.sanitizer import workloads
from devsafe.sanitizer import sanitize

ROUNDS = 60
# So narrow that launching operators is all of its time, as generation's is on a GPU.
NARROW = {"n_embd": 12, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return function(*args, **(kwargs or {}))


def seconds(work: Callable[[], object], mode: Callable[[], Any]) -> float:
    with mode():
        work()  # A new check first has to meet the model's tensors.
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def measure(name: str, work: Callable[[], object]) -> dict[str, object]:
    with Counting() as operators:
        work()
    modes = (contextlib.nullcontext, Counting, sanitize)
    rounds = [[seconds(work, mode) for mode in modes] for _ in range(ROUNDS)]
    # The differences are smaller than a busy machine's noise, which only ever adds time.
    plain, counted, checked = (1e6 * min(times) / operators.count for times in zip(*rounds, strict=True))
    added, floor = checked - plain, counted - plain
    print(f"{name}: {added:.1f} microseconds added to each operator, and {floor:.1f} by counting them alone")
    return {"workload": name, "operators": operators.count, "added_us": added, "counting_us": floor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=record.DATA / "benchmarks" / "operators.json")
    args = parser.parse_args()
    devsafe.sim.install("cuda", devices=1)
    print("simulated: these are CPU times")
    rows = [measure(name, work) for name, work in workloads(2, 16, **NARROW).items()]
    record.save(args.out, rows, command="python -m benchmarks.operators", simulated=True)


if __name__ == "__main__":
    main()
