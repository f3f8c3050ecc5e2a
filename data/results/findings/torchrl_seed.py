"""TorchRL's check_env_specs(seed=...) reseeds every GPU, and restores only one.

Needs two CUDA GPUs and `pip install torchrl==0.15.0`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from torchrl.envs import PendulumEnv, check_env_specs
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install torchrl==0.15.0`.")


def experiment(control: bool) -> tuple[str, str]:
    """The control calls it inside torch.random.fork_rng."""
    draws = set()
    for seed in (1, 2, 3):
        env = PendulumEnv()
        torch.manual_seed(seed)
        with torch.random.fork_rng(devices=[0, 1], enabled=control):
            check_env_specs(env, seed=0)
        draws.add(torch.rand(1, device="cuda:1").item())
    return f"{len(draws)} distinct from three seeds", "3 distinct from three seeds"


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
