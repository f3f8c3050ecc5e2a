"""TorchRL's collector takes its first action before an update of the weights has finished.

Needs a CUDA GPU and `pip install torchrl==0.15.0 gymnasium`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install torchrl==0.15.0 gymnasium`.")


def experiment(control: bool) -> tuple[list[float], list[float]]:
    """The control waits for the GPU before the loop."""
    network = torch.nn.Linear(3, 1).cuda()
    torch.nn.init.zeros_(network.weight)
    torch.nn.init.zeros_(network.bias)
    options = {"frames_per_batch": 3, "total_frames": 3, "device": "cuda:0", "return_same_td": True}
    policy = TensorDictModule(network, ["observation"], ["action"])
    collector = Collector(GymEnv("Pendulum-v1"), policy, **options)
    torch.cuda._sleep(2_000_000_000)  # as an update that takes about a second
    torch.nn.init.ones_(network.bias)  # With the new weights, every action is 1.
    if control:
        torch.cuda.synchronize()
    (actions,) = [batch["action"].flatten().tolist() for batch in collector]
    return actions, [1.0, 1.0, 1.0]


if __name__ == "__main__":
    if torch.cuda.device_count() < 1:
        sys.exit(f"No verdict: this needs a CUDA GPU, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("torchrl", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
