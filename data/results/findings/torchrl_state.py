"""A worker of TorchRL's ParallelEnv overwrites the input of the next step with its previous result.

Needs a CUDA GPU and `pip install torchrl==0.15.0`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from torchrl.envs import ParallelEnv, PendulumEnv, SerialEnv
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install torchrl==0.15.0`.")


class SlowPendulum(PendulumEnv):
    batch_locked = True

    @property
    def _step_mdp(self):
        """The worker calls this just before its last write, which is then late, as on a crowded GPU."""
        torch.cuda._sleep(1_000_000_000)
        return super()._step_mdp


def make_env() -> SlowPendulum:
    return SlowPendulum(seed=0, device="cuda:0")


def experiment(control: bool) -> tuple[list[float], list[float]]:
    """The control uses SerialEnv."""
    env = SerialEnv(1, make_env) if control else ParallelEnv(1, make_env, mp_start_method="spawn")
    data, angles, reached = env.reset(), [0.0, 1.0, 2.0, 3.0], []
    data["action"] = torch.zeros(1, 1, device="cuda:0")
    for angle in angles:
        # Put the pendulum somewhere, at rest, as a planner does. One step then moves it by under 0.05.
        data["th"].fill_(angle)
        data["thdot"].zero_()
        reached.append(round(env.step(data.clone())["next", "th"].item(), 1))
    env.close()
    return reached, angles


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
