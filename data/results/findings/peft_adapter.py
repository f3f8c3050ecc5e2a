"""PEFT loads an adapter through GPU 0, although the model is on GPU 1 and that is the current one.

Needs two CUDA GPUs and `pip install peft==0.22.0`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
import tempfile
from importlib.metadata import version

try:
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install peft==0.22.0`.")


def base_model() -> torch.nn.Module:
    return torch.nn.ModuleDict({"layer": torch.nn.Linear(64, 64)})


def experiment(control: bool) -> tuple[str, str]:
    """The control passes torch_device="cuda:1"."""
    torch.cuda.set_device(1)
    model = base_model().to("cuda:1")
    with tempfile.TemporaryDirectory() as folder:
        get_peft_model(base_model(), LoraConfig(r=4, target_modules=["layer"])).save_pretrained(folder)
        torch.cuda.reset_peak_memory_stats(0)
        PeftModel.from_pretrained(model, folder, torch_device="cuda:1" if control else None)
    return f"{torch.cuda.max_memory_allocated(0)} bytes on GPU 0", "0 bytes on GPU 0"


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        sys.exit(f"No verdict: this needs two CUDA GPUs, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("peft", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
