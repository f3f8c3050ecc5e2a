"""TorchRL's loggers record metrics that have not arrived from a second GPU.

Needs two CUDA GPUs and `pip install torchrl==0.15.0`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
import tempfile
from importlib.metadata import version

try:
    import torch
    from torchrl.record.loggers import CSVLogger
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install torchrl==0.15.0`.")


def experiment(control: bool) -> tuple[list[float], list[float]]:
    """The control logs numbers in place of tensors."""
    losses, logged = [11.0, 22.0, 33.0], []
    with tempfile.TemporaryDirectory() as folder:
        logger = CSVLogger("run", folder)
        for step, value in enumerate(losses):
            loss = torch.tensor(value, device="cuda:1")
            with torch.cuda.device(1):
                torch.cuda._sleep(200_000_000)  # as a backward pass that takes about 0.1 s
            logged.append(logger.log_metrics({"loss": loss.item() if control else loss}, step)["loss"])
    return logged, losses


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        sys.exit(f"No verdict: this needs two CUDA GPUs, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("torchrl", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
