"""verl's param_offload loses the values of an FSDP2 shard that is shorter than the other ranks'.

Needs a CUDA GPU and `pip install verl==0.9.1`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from verl.utils.fsdp_utils import load_fsdp_model_to_gpu, offload_fsdp_model_to_cpu
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install verl==0.9.1`.")


def experiment(control: bool) -> tuple[list[float], list[float]]:
    """The control has 9 rows, which three ranks divide evenly. The trial has 8."""
    # This process is the last of three ranks. Offloading makes no collective, so the others need not exist.
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=2, world_size=3)
    rows = 9 if control else 8
    model = torch.nn.Embedding.from_pretrained(torch.arange(rows, 2.0 * rows).unsqueeze(1)).cuda()
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cuda", (3,)))
    before = model.weight.to_local().flatten().tolist()
    torch.cuda._sleep(1_000_000_000)  # about 0.5 s of other work
    offload_fsdp_model_to_cpu(model)
    load_fsdp_model_to_gpu(model)
    after = model.weight.to_local().flatten().tolist()
    torch.distributed.destroy_process_group()
    return after, before


if __name__ == "__main__":
    if torch.cuda.device_count() < 1:
        sys.exit(f"No verdict: this needs a CUDA GPU, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("verl", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
