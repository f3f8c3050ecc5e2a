"""`fingerprint` on the CPU, against one copy of the model's state dict into memory that it has used before."""

import statistics
import time
from functools import partial

import torch
from torch import nn

import devsafe
from benchmarks.record import DATA, save
from benchmarks.weight_contestants import build

MODELS = [
    ("distilgpt2", torch.float32),
    ("16 large layers", torch.float32),
    ("16 large layers", torch.bfloat16),
    ("2,000 small tensors", torch.float32),
]
ROUNDS, TARGET = 15, 3


def copy(model: nn.Module, other: dict[str, torch.Tensor]) -> None:
    for name, tensor in model.state_dict().items():
        other[name].copy_(tensor)


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for name, dtype in MODELS:
        model = build(name, "cpu").to(dtype)
        other = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        methods = {"fingerprint": partial(devsafe.fingerprint, model), "copy": partial(copy, model, other)}
        seconds: dict[str, list[float]] = {method: [] for method in methods}
        for _ in range(ROUNDS):
            for method, run in methods.items():
                started = time.perf_counter()
                run()
                seconds[method].append(time.perf_counter() - started)
        ms = {method: 1e3 * statistics.median(samples) for method, samples in seconds.items()}
        rows += [
            {"model": name, "dtype": str(dtype), "method": key, "ms": taken} for key, taken in ms.items()
        ]
        ratio = ms["fingerprint"] / ms["copy"]
        verdict = "met" if ratio <= TARGET else "MISSED"
        print(f"{name}, {dtype}: {ms['fingerprint']:.1f} ms, {ratio:.2f} copies, target {TARGET}: {verdict}")
    save(DATA / "benchmarks/fingerprint.json", rows, command="python -m benchmarks.fingerprint")


if __name__ == "__main__":
    main()
