"""What the sanitizer costs on distilgpt2: on the accelerator if there is one, else on the simulator."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch

import devsafe
from benchmarks import record
from devsafe.sanitizer import sanitize

TARGET = 1.5
ROUNDS = 5
NEW_TOKENS = 16


def workloads(batch: int, length: int, **sizes: int) -> dict[str, Callable[[], object]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    device = devsafe.resolve_device()
    model = GPT2LMHeadModel(GPT2Config(n_layer=6, **sizes)).to(device)  # distilgpt2, with random weights
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, (batch, length))

    def train() -> float:
        ids = tokens.to(device)
        loss = model.train()(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def generate() -> object:
        ids = tokens[:, :16].to(device)
        limits = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return (
            model.eval().generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **limits).tolist()
        )

    return {
        f"training step, {batch} x {length} tokens": train,
        f"generate, {batch} x {NEW_TOKENS} tokens": generate,
    }


def seconds(work: Callable[[], object], checked: bool, repeats: int) -> float:
    with sanitize() if checked else contextlib.nullcontext():
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - start) / repeats


def measure(name: str, work: Callable[[], object], repeats: int) -> dict[str, object]:
    seconds(work, True, 1)
    pairs = [(seconds(work, False, repeats), seconds(work, True, repeats)) for _ in range(ROUNDS)]
    plain, checked = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(second / first for first, second in pairs)
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"{name}: {plain:.1f} ms, checked {checked:.1f} ms, {ratio:.2f} times (target {TARGET}: {verdict})")
    return {"workload": name, "plain_ms": plain, "checked_ms": checked, "ratio": ratio, "target": TARGET}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=record.DATA / "benchmarks" / "sanitizer.json")
    args = parser.parse_args()
    simulated = not torch.accelerator.is_available()
    if simulated:
        devsafe.sim.install("cuda", devices=1)
    print("simulated: these are CPU times" if simulated else "measured on the accelerator")
    batch, length, repeats = (2, 64, 1) if simulated else (8, 512, 5)
    rows = [measure(name, work, repeats) for name, work in workloads(batch, length).items()]
    record.save(args.out, rows, command="python -m benchmarks.sanitizer", simulated=simulated)


if __name__ == "__main__":
    main()
