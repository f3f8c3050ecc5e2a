"""torchao's CPUOffloadOptimizer steps before the gradient has arrived from a second GPU.

Needs two CUDA GPUs and `pip install torchao==0.18.0`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from torchao.optim import CPUOffloadOptimizer
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install torchao==0.18.0`.")


class SlowStream(torch.cuda.Stream):
    def wait_stream(self, other):
        """The download that follows takes about 0.1 s longer, as a large gradient's does."""
        super().wait_stream(other)
        with torch.cuda.stream(self), torch.cuda.device(1):
            torch.cuda._sleep(200_000_000)


def experiment(control: bool) -> tuple[list[float], list[float]]:
    """The control makes the model's GPU current."""
    weight = torch.zeros(4096, device="cuda:1", requires_grad=True)  # Smaller ones are not offloaded.
    history = []
    with torch.cuda.device(1 if control else 0):
        optimizer = CPUOffloadOptimizer([weight], torch.optim.SGD, lr=1.0)
        optimizer.stream = SlowStream(optimizer.stream.device)
        for gradient in (-1, -10, -100):
            optimizer.zero_grad()
            (gradient * weight).sum().backward()
            optimizer.step()
            history.append(weight[0].item())
    return history, [1.0, 11.0, 111.0]


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        sys.exit(f"No verdict: this needs two CUDA GPUs, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("torchao", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
