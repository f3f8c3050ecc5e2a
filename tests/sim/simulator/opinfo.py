"""Holds the simulator to torch's own operator database: forward and backward, simulated against CPU.

python -m tests.sim.simulator.opinfo [--sample N] [--backend B] [--out FILE] [NAME...]
"""

import argparse
import multiprocessing
import random
import sys
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import devsafe.sim
from benchmarks.record import save

REQUIRED = 0.99  # of the operators compared, the share that must agree
COMPARED = 0.9  # of the operators chosen, the share for which the CPU must give a result
CRASH = "the interpreter crashed"
UNDEFINED_VALUES = ("empty", "new_empty", "resize_")


def to_host(value):
    """A CPU copy with the same strides over the same whole storage, which `as_strided` can see."""
    if isinstance(value, str | torch.device) and str(value).startswith(("cuda", "npu")):
        return "cpu"
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        copy = value.detach().cpu()
    else:
        copy = torch.empty(0, dtype=value.dtype)
        copy.set_(value.untyped_storage().cpu(), value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def evaluate(op, inputs):
    first, args, kwargs = inputs
    torch.manual_seed(0)
    outputs = op(first, *args, **kwargs)
    sources = [tensor for tensor in tensors(inputs) if tensor.requires_grad]
    results = [tensor for tensor in tensors(outputs) if tensor.requires_grad]
    if not sources or not results:
        return outputs, ()
    loss = sum(weighted_sum(result) for result in results)
    return outputs, torch.autograd.grad(loss, sources, allow_unused=True)


def weighted_sum(result):
    result = result.to_dense()
    result = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
    # Unequal weights, because the gradient of a plain sum hides a permutation.
    return (result * torch.linspace(1, 2, result.numel(), device=result.device).view(result.shape)).sum()


def compare(op, device):
    """How many samples agreed, forward and backward. Raises at the first that does not."""
    supported = op.supported_dtypes("cpu")
    if device.startswith("cuda") and not op.supported_dtypes("cuda"):
        return 0, 0  # a card refuses it, and so does the simulator
    dtype = next(
        (d for d in (torch.float32, torch.complex64, torch.int64, torch.uint8) if d in supported), None
    )
    if dtype is None:
        return 0, 0
    gradients = (
        op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    )
    forward = backward = 0
    for sample in op.sample_inputs(device, dtype, requires_grad=gradients):
        inputs = (sample.input, sample.args, sample.kwargs)
        try:
            expected = evaluate(op, tree_map(to_host, inputs))
        except Exception:
            continue  # the CPU gives no answer to compare with
        actual = evaluate(op, inputs)
        on_card = any(not tensor.is_cpu for tensor in tensors(inputs))
        if on_card and "device" not in sample.kwargs and op.name != "to":
            assert all(str(tensor.device) == device for tensor in tensors(actual[0])), (
                "a result left the card"
            )
        if op.name.startswith(UNDEFINED_VALUES):
            actual, expected = (
                [(*t.shape, *t.stride()) for t in tensors(side)] for side in (actual, expected)
            )
        torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)
        forward, backward = forward + 1, backward + bool(tensors(expected[1:]))
    return forward, backward


def compare_number(number, device):
    try:
        return compare(op_db[number], device)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def outcomes(numbers, device):
    """Each operator's counts, or its error as text. A worker does the work, so a crash is one more error."""
    numbers = list(numbers)
    while numbers:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            try:
                while numbers:
                    op = op_db[numbers[0]]
                    yield op, worker.submit(compare_number, numbers.pop(0), device).result()
            except BrokenProcessPool:
                yield op, CRASH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--sample", type=int)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--out")
    args = parser.parse_args()
    devsafe.sim.install(args.backend)
    warnings.simplefilter("ignore")
    if unknown := set(args.names) - {op.name for op in op_db}:
        parser.error(f"torch's database has no operator called {', '.join(sorted(unknown))}.")
    ops = [number for number, op in enumerate(op_db) if not args.names or op.name in args.names]
    ops = random.Random(0).sample(ops, args.sample) if args.sample else ops
    forward = backward = 0
    differ, untested = {}, []
    for op, counts in outcomes(ops, f"{args.backend}:1"):
        if isinstance(counts, str):
            differ[op.full_name] = counts
            print(f"differs: {op.full_name}: {differ[op.full_name]}", flush=True)
            continue
        untested += [] if counts[0] else [op.full_name]
        forward, backward = forward + counts[0], backward + counts[1]
    tested = len(ops) - len(untested)
    agree = tested - len(differ)
    print(f"{agree} of {tested} operators agree ({forward} samples, {backward} with gradients)")
    print(f"only on the CPU, or only on a card: {', '.join(untested) or 'none'}")
    if args.out:
        row = {"backend": args.backend, "operators": tested, "agree": agree, "samples": forward}
        row |= {"with_gradients": backward, "differ": differ, "no_cpu_result": untested}
        save(args.out, [row], command="make opinfo", simulated=True)
    if tested < COMPARED * len(ops) or not tested:
        return f"Only {tested} of {len(ops)} operators were compared with the CPU, which is too few to pass."
    return agree < REQUIRED * tested or CRASH in differ.values()


if __name__ == "__main__":
    sys.exit(main())
