"""TensorDict.to("cpu") returns before its copies from a second GPU have arrived.

Needs two CUDA GPUs and `pip install tensordict==0.16.2`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from tensordict import TensorDict
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install tensordict==0.16.2`.")


def experiment(control: bool) -> tuple[list[int], list[int]]:
    """The control passes non_blocking=False."""
    rewards, read = [1, 2, 3] if control else [11, 22, 33], []
    for reward in rewards:
        batch = TensorDict(reward=torch.tensor(reward, device="cuda:1"))
        with torch.cuda.device(1):
            torch.cuda._sleep(200_000_000)  # about 0.1 s of other work
        on_host = batch.to("cpu", non_blocking=False) if control else batch.to("cpu")
        read.append(on_host.pop("reward").item())
    return read, rewards


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        sys.exit(f"No verdict: this needs two CUDA GPUs, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("tensordict", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
