"""Speed and peak host memory of `devsafe.load`, against safetensors' `load_file`.

On the CPU the peer is given backend="pread", from safetensors 0.8, so that its tensors own their memory as ours do.
The checkpoint is generated, with the shapes of a GPT-2, and is in the page cache: this measures the readers and not
the disk. Memory is measured on Linux only, for each reader in a fresh process.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import devsafe
from benchmarks.record import DATA, save

Tensors = dict[str, torch.Tensor]
SHARDS = 6
SPEED_TARGET = 1.10
CARD_SPEED_TARGET = 0.333  # three times as fast
MEMORY_TARGET = 1.5  # "about one shard"


def blocks(first: int, count: int, width: int) -> Tensors:
    matrices = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1), "norm1": (0, 1), "norm2": (0, 1)}
    tensors = {}
    for block in range(first, first + count):
        for name, (rows, columns) in matrices.items():
            tensors[f"h.{block}.{name}.weight"] = torch.ones(rows * width or 1, columns * width)
            tensors[f"h.{block}.{name}.bias"] = torch.ones(columns * width)
    return tensors


def write(folder: Path, shards: int, count: int, width: int) -> Path:
    folder.mkdir()
    homes = {}
    for number in range(shards):
        name = "model.safetensors" if shards == 1 else f"model-{number + 1:05}-of-{shards:05}.safetensors"
        tensors = blocks(number * count, count, width)
        save_file(tensors, folder / name)
        homes |= dict.fromkeys(tensors, name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def with_load_file(folder: Path, device: str) -> Tensors:
    files = sorted(folder.glob("*.safetensors"))
    options = {"backend": "pread"} if device == "cpu" else {}
    return {key: tensor for file in files for key, tensor in load_file(file, device, **options).items()}


def with_devsafe(folder: Path, device: str) -> Tensors:
    return devsafe.load(folder, device)


READERS: dict[str, Callable[[Path, str], Tensors]] = {"devsafe": with_devsafe, "load_file": with_load_file}


def seconds(reader: str, folder: Path, device: str) -> float:
    start = time.perf_counter()
    tensors = READERS[reader](folder, device)
    if device != "cpu":
        torch.accelerator.synchronize(device)
    taken = time.perf_counter() - start
    del tensors  # Freeing them is not timed.
    return taken


def speed(name: str, folder: Path, device: str, rounds: int) -> dict[str, Any]:
    times: dict[str, list[float]] = {reader: [] for reader in READERS}
    for number in range(rounds + 1):
        for reader in sorted(READERS, reverse=number % 2 == 1):
            times[reader].append(seconds(reader, folder, device))
    ours, theirs = times["devsafe"][1:], times["load_file"][1:]
    return {
        "case": name,
        "device": device,
        "devsafe_ms": round(statistics.median(ours) * 1e3, 2),
        "load_file_ms": round(statistics.median(theirs) * 1e3, 2),
        "ratio": round(statistics.median(a / b for a, b in zip(ours, theirs, strict=True)), 3),
        "target": SPEED_TARGET if device == "cpu" else CARD_SPEED_TARGET,
    }


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def peak_growth(reader: str, folder: Path, warm_up: Path, device: str) -> int:
    """How far a load raises the resident set at its peak, mapped file pages included."""
    READERS[reader](warm_up, device)
    before, peak = resident("VmRSS"), 0
    # Sampled, because sandboxed kernels keep no high-water mark.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(READERS[reader], folder, device)
        while not loading.done():
            peak = max(peak, resident("VmRSS"))
            time.sleep(0.001)
        loading.result()
        return max(peak, resident("VmRSS")) - before


def memory(folder: Path, warm_up: Path, device: str) -> dict[str, Any]:
    peaks = {}
    for reader in READERS:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
            peaks[reader] = pool.submit(peak_growth, reader, folder, warm_up, device).result()
    sizes = [file.stat().st_size for file in folder.glob("*.safetensors")]
    kept = sum(sizes) if device == "cpu" else 0
    return {
        "case": "peak host memory, in shards" + (", beyond the model" if device == "cpu" else ""),
        "device": device,
        "devsafe_mb": round(peaks["devsafe"] / 1e6),
        "load_file_mb": round(peaks["load_file"] / 1e6),
        "shard_mb": round(max(sizes) / 1e6),
        "model_mb": round(sum(sizes) / 1e6),
        "ratio": round((peaks["devsafe"] - kept) / max(sizes), 3),
        "target": MEMORY_TARGET,
    }


def measure(scratch: Path, device: str, rounds: int) -> list[dict[str, Any]]:
    single = write(scratch / "single", 1, 12, 768)
    sharded = write(scratch / "sharded", SHARDS, 4, 768)
    small = write(scratch / "small", 1, 170, 16)
    rows = [
        speed("one file, 340 MB", single, device, rounds),
        speed(f"{SHARDS} shards, 680 MB", sharded, device, rounds),
        speed("2,040 small tensors", small, device, rounds),
    ]
    if sys.platform == "linux":
        rows.append(memory(sharded, small, device))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure(Path(scratch), "cpu" if args.device == "cpu" else "cuda:0", args.rounds)
    for row in rows:
        figures = ", ".join(f"{key} {value}" for key, value in row.items() if key.endswith(("_ms", "_mb")))
        verdict = "met" if row["ratio"] <= row["target"] else "MISSED"
        print(f"{row['case']}: {row['ratio']:.2f} (target {row['target']:.2f}, {verdict}); {figures}")
    default = DATA / "benchmarks" / ("load.json" if args.device == "cpu" else "load_cuda.json")
    save(args.out or default, rows, command=f"python -m benchmarks.load --device {args.device}")


if __name__ == "__main__":
    main()
