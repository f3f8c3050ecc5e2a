"""`move` against the other generic movers, on 7 keys of 512 ragged tensors.

With no option it times the no-op on the CPU. `--device cuda` times the upload and the download against
accelerate, and means something only on a real GPU.
"""

import argparse
import importlib.metadata
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import send_to_device

import devsafe
from benchmarks.record import DATA, save

Batch = dict[str, list[torch.Tensor]]
Mover = Callable[[Any, torch.device], Any]

CPU = torch.device("cpu")
DTYPES = {
    "tokens": torch.int64,
    "loss_masks": torch.int32,
    **dict.fromkeys(["log_probs", "ref_log_probs", "advantages", "values", "returns"], torch.float32),
}
# "Flat" allows for the larger batch falling out of the processor's cache.
FLAT = 1.5


def rollout(samples: int = 512) -> Batch:
    lengths = torch.randint(16, 512, (samples,), generator=torch.Generator().manual_seed(0)).tolist()
    return {
        key: [(100 * torch.rand(length)).to(dtype) for length in lengths] for key, dtype in DTYPES.items()
    }


def generic_movers() -> dict[str, Mover]:
    import optree
    from lightning_fabric.utilities import move_data_to_device
    from torch.utils._pytree import tree_map_only

    # torchtnt's package imports pkg_resources, which setuptools has dropped. This file does not.
    file = importlib.metadata.distribution("torchtnt").locate_file("torchtnt/utils/device.py")
    torchtnt = runpy.run_path(str(file))
    return {
        "accelerate": send_to_device,
        "Lightning": move_data_to_device,
        "torchtnt": torchtnt["copy_data_to_device"],
        "torch pytree": lambda batch, device: tree_map_only(torch.Tensor, lambda x: x.to(device), batch),
        "optree": lambda batch, device: optree.tree_map(lambda x: x.to(device), batch),
    }


def microseconds(jobs: dict[str, tuple[Mover, Batch]], device: torch.device, rounds: int) -> dict[str, float]:
    """The median time per tensor of each job, taken in turns. It ends when the GPU is idle."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    card = next(
        (d for _, batch in jobs.values() for d in (device, batch["tokens"][0].device) if d != CPU), None
    )
    for _ in range(rounds + 2):
        for name, (mover, batch) in jobs.items():
            start = time.perf_counter()
            result = mover(batch, device)
            if card:
                torch.accelerator.synchronize(card)
            times[name].append((time.perf_counter() - start) * 1e6 / sum(map(len, batch.values())))
            del result
    return {name: statistics.median(samples[2:]) for name, samples in times.items()}


def check(movers: dict[str, Mover], batch: Batch, device: torch.device) -> None:
    for name, mover in movers.items():
        moved = mover(batch, device)
        devsafe.check_device(moved, device)
        assert all(torch.cat(moved[key]).cpu().equal(torch.cat(batch[key]).cpu()) for key in batch), name


def compare(
    case: str, peers: dict[str, Mover], source: torch.device, device: torch.device, targets: dict[str, float]
) -> list[dict[str, Any]]:
    batch, large = devsafe.move(rollout(), source), devsafe.move(rollout(5120), source)
    movers = {"devsafe": devsafe.move, **peers}
    check(movers, batch, device)
    jobs = {name: (mover, batch) for name, mover in movers.items()}
    times = microseconds(jobs, device, rounds=30)
    # A run of its own: the large batch empties the processor's cache for whichever mover comes next.
    sizes = microseconds({"small": jobs["devsafe"], "large": (devsafe.move, large)}, device, rounds=10)
    ours = times["devsafe"]
    print(f"{case}: devsafe takes {ours:.2f} µs per tensor")
    rows: list[dict[str, Any]] = [{"case": case, "mover": "devsafe", "us_per_tensor": ours}]
    for name in peers:
        ratio, target = times[name] / ours, targets.get(name)
        verdict = f" (target {target:g}: {'met' if ratio >= target else 'MISSED'})" if target else ""
        print(f"  {name:13}{times[name]:6.2f} µs  devsafe is {ratio:.1f} times as fast{verdict}")
        rows.append(
            {"case": case, "mover": name, "us_per_tensor": times[name], "ratio": ratio, "target": target}
        )
    growth = sizes["large"] / sizes["small"]
    verdict = "met" if growth <= FLAT else "MISSED"
    print(f"  ten times the batch: {growth:.2f} times the time per tensor (at most {FLAT}: {verdict})")
    rows.append({"case": f"{case}, ten times the batch", "mover": "devsafe", "us_per_tensor": sizes["large"]})
    rows[-1].update(ratio=growth, at_most=FLAT)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.empty(0, device=options.device).device
    if device == CPU:
        peers, name, command = generic_movers(), "move", "python -m benchmarks.move"
        rows = compare("no-op", peers, CPU, CPU, {**dict.fromkeys(peers, 1), "accelerate": 3})
    else:
        peers = {"accelerate": send_to_device}
        name, command = f"move_{device.type}", f"python -m benchmarks.move --device {options.device}"
        rows = compare("upload", peers, CPU, device, {"accelerate": 3})
        rows += compare("download", peers, device, CPU, {})
        rows += compare("already on the GPU", peers, device, device, {"accelerate": 2})
    simulated = "devsafe.sim" in sys.modules
    if simulated:
        print("The device is simulated, so these are not a device's times.")
    save(options.out or DATA / "benchmarks" / f"{name}.json", rows, command=command, simulated=simulated)


if __name__ == "__main__":
    main()
