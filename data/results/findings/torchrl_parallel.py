"""Under a collector, the workers of TorchRL's ParallelEnv on a GPU step with the previous action.

Needs a CUDA GPU and `pip install torchrl==0.15.0`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.data import Composite, Unbounded
    from torchrl.envs import EnvBase, ParallelEnv, SerialEnv
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install torchrl==0.15.0`.")


class Echo(EnvBase):
    """Its observation is the action that it was given."""

    def __init__(self):
        super().__init__(device="cuda:0")
        self.observation_spec = Composite(observation=Unbounded(1))
        self.action_spec = Unbounded(1)

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        echo = tensordict["action"].clone()
        return TensorDict(observation=echo, reward=echo, done=torch.zeros_like(echo, dtype=torch.bool))

    def _set_seed(self, seed):
        pass


def policy(observation: torch.Tensor) -> torch.Tensor:
    torch.cuda._sleep(500_000_000)  # as a network that takes about 0.3 s
    return torch.randint_like(observation, 100)


def experiment(control: bool) -> tuple[list[float], list[float]]:
    """The control uses SerialEnv."""
    torch.manual_seed(0)
    env = SerialEnv(1, Echo) if control else ParallelEnv(1, Echo, mp_start_method="spawn")
    actor = TensorDictModule(policy, ["observation"], ["action"])
    collector = Collector(env, actor, frames_per_batch=4)
    batch = next(iter(collector))
    received, chosen = batch["next", "observation"].flatten().tolist(), batch["action"].flatten().tolist()
    collector.shutdown()
    return received, chosen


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
