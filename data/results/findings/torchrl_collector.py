"""TorchRL's collector steps the environment with actions that have not arrived from a second GPU.

Needs two CUDA GPUs and `pip install torchrl==0.15.0 gymnasium`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import gymnasium
    import torch
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import GymWrapper
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install torchrl==0.15.0 gymnasium`.")


def experiment(control: bool) -> tuple[str, str]:
    """The control passes no_cuda_sync=True, which makes the downloads blocking."""
    right = []

    class Judge(gymnasium.Wrapper):
        # The collector stacks its batch later, so only the environment knows what it was given.
        def step(self, action):
            right.append(abs(action.item() - self.unwrapped.state[1]) < 1e-4)
            return super().step(action)

    def policy(observation):
        with torch.cuda.device(1):
            torch.cuda._sleep(200_000_000)  # as a network that takes about 0.1 s
        return observation[2:].clone()  # the pendulum's speed

    env = GymWrapper(Judge(gymnasium.make("Pendulum-v1")))
    env.set_seed(int(control))
    actor = TensorDictModule(policy, ["observation"], ["action"])
    devices = {"policy_device": "cuda:1", "env_device": "cpu", "storing_device": "cpu"}
    collector = Collector(env, actor, frames_per_batch=10, no_cuda_sync=control, **devices)
    next(iter(collector))
    return f"{sum(right)} of the policy's actions", "10 of the policy's actions"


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
