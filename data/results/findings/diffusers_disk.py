"""diffusers' group offloading brings weights back from disk to GPU 0, whichever GPU it was given.

Needs two CUDA GPUs and `pip install diffusers==0.43.0 accelerate`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
import tempfile
from importlib.metadata import version

try:
    import torch
    from diffusers.hooks import apply_group_offloading
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install diffusers==0.43.0 accelerate`.")


def experiment(control: bool) -> tuple[str, str]:
    """The control offloads to memory."""
    torch.cuda.set_device(1)
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)).requires_grad_(False), torch.ones(4)
    wanted = model(x)
    with tempfile.TemporaryDirectory() as folder:
        options = {"offload_type": "leaf_level", "offload_to_disk_path": None if control else folder}
        apply_group_offloading(model, torch.device("cuda:1"), **options)
        try:
            is_right = torch.allclose(model(x.to("cuda:1")).cpu(), wanted, atol=1e-3)
        except RuntimeError as error:
            if "same device" not in str(error):
                raise
            return str(error), "the CPU's output"
    return "the CPU's output" if is_right else "another output", "the CPU's output"


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        sys.exit(f"No verdict: this needs two CUDA GPUs, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("diffusers", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
