"""diffusers' group offloading runs a block before its weights have been uploaded.

Needs a CUDA GPU and `pip install diffusers==0.43.0 accelerate`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version
from unittest.mock import patch

try:
    import torch
    from diffusers.hooks import apply_group_offloading
    from torch import nn
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install diffusers==0.43.0 accelerate`.")


class SlowStream(torch.cuda.Stream):
    def synchronize(self):
        """The upload that follows takes about 0.1 s longer, as a large block's does."""
        super().synchronize()
        with torch.cuda.stream(self):
            torch.cuda._sleep(200_000_000)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).requires_grad_(False)

    def forward(self, x):
        return self.blocks(x)


def experiment(control: bool) -> tuple[str, str]:
    """The control passes use_stream=False."""
    torch.manual_seed(int(control))
    model, x = Blocks(), torch.ones(4)
    wanted = model(x)
    with patch("torch.cuda.Stream", SlowStream):
        apply_group_offloading(model, torch.device("cuda:0"), num_blocks_per_group=1, use_stream=not control)
    is_right = torch.allclose(model(x.cuda()).cpu(), wanted, atol=1e-3)
    return "the CPU's output" if is_right else "another output", "the CPU's output"


if __name__ == "__main__":
    if torch.cuda.device_count() < 1:
        sys.exit(f"No verdict: this needs a CUDA GPU, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("diffusers", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
