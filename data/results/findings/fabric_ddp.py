"""Lightning Fabric's first forward pass can run before DDP has copied rank 0's weights.

Needs two CUDA GPUs and `pip install lightning-fabric==2.6.6`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context

try:
    import torch
    from lightning_fabric.strategies import DDPStrategy
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install lightning-fabric==2.6.6`.")


class SlowToBroadcast(torch.nn.Linear):
    def named_buffers(self, *args, **kwargs):
        """DDP calls this just before its broadcast, which then takes longer, as a large model's does."""
        torch.cuda._sleep(500_000_000)
        return super().named_buffers(*args, **kwargs)


def first_output(rank: int, store: str, control: bool) -> float:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    for _ in range(2):  # The first round loads the kernels, which can wait for the GPU and hide a race.
        model, x = SlowToBroadcast(1, 1, bias=False, device="cuda"), torch.ones(1, device="cuda")
        torch.nn.init.constant_(model.weight, 11 if rank == 0 else 22)
        torch.cuda.synchronize()
        model = DDPStrategy(parallel_devices=[x.device]).setup_module(model)
        if control:
            torch.cuda.synchronize()
        output = model(x).item()
        torch.cuda.synchronize()
    torch.distributed.destroy_process_group()
    return output


def experiment(control: bool) -> tuple[list[float], list[float]]:
    """The control waits for the GPU after the set-up."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        ranks = [pool.submit(first_output, rank, f"{folder}/store", control) for rank in (0, 1)]
        return [rank.result() for rank in ranks], [11.0, 11.0]


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        sys.exit(f"No verdict: this needs two CUDA GPUs, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("lightning-fabric", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
