"""What the simulator costs: a training step against the same step on the CPU, start-up, and a late copy."""

import argparse
import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import devsafe.sim
from benchmarks.record import DATA, save

START = """
import time, torch
began = time.perf_counter()
import devsafe.sim
devsafe.sim.install()
torch.ones(1, device="cuda").item()
print(time.perf_counter() - began)
"""


def stepper(
    model: torch.nn.Module, x: torch.Tensor, loss: Callable[..., torch.Tensor], device: str
) -> Callable[[], float]:
    model, x = copy.deepcopy(model).to(device), x.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        value = loss(model, x)
        value.backward()
        optimizer.step()
        value.item()
        return time.perf_counter() - began

    return step


def compare(name: str, target: float, rounds: int, *job: Any) -> dict[str, Any]:
    steps = [stepper(*job, device) for device in ("cpu", "cuda")]
    times = [[step() for step in steps] for _ in range(rounds + 2)][2:]
    cpu, simulated = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    ratio = simulated / cpu
    print(
        f"{name}: {cpu:.2f} ms on the CPU, {simulated:.2f} ms simulated, {ratio:.2f} times (target {target})"
    )
    return {"case": name, "cpu_ms": cpu, "simulated_ms": simulated, "ratio": ratio, "target": target}


def late_copies() -> dict[str, Any]:
    def microseconds_each(count: int) -> float:
        tensors = [torch.ones(8, device="cuda") for _ in range(count)]
        torch.cuda.synchronize()
        began = time.process_time()
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        torch.cuda.synchronize()
        return (time.process_time() - began) / len(copies) * 1e6

    times = [[microseconds_each(count) for count in (200, 4000)] for _ in range(6)][1:]
    few, many = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"a non-blocking copy: {few:.0f} us among 200, {many:.0f} us among 4,000 (target 1.25 times)")
    return {
        "case": "late copies",
        "us_among_200": few,
        "us_among_4000": many,
        "ratio": many / few,
        "target": 1.25,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=DATA / "benchmarks" / "simulator.json")
    args = parser.parse_args()
    torch.set_num_threads(1)
    start = statistics.median(float(subprocess.check_output([sys.executable, "-c", START])) for _ in range(3))
    print(f"start-up adds {start:.2f} s (target 1)")
    devsafe.sim.install()
    layers = [
        torch.nn.Linear(32, 64),
        torch.nn.Tanh(),
        torch.nn.Linear(64, 64),
        torch.nn.Tanh(),
        torch.nn.Linear(64, 4),
    ]
    gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    rows = [
        {"case": "start-up", "seconds": start, "target": 1},
        compare(
            "small MLP",
            3,
            500,
            torch.nn.Sequential(*layers),
            torch.randn(32, 32),
            lambda m, x: m(x).square().mean(),
        ),
        compare("distilgpt2", 1.3, 5, gpt, torch.randint(50_000, (2, 64)), lambda m, x: m(x, labels=x).loss),
        late_copies(),
    ]
    save(args.out, rows, command="python -m benchmarks.simulator", simulated=True)


if __name__ == "__main__":
    main()
