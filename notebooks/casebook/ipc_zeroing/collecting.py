"""The CartPole job on a TorchRL collector.

TorchRL is imported inside the functions, so that a notebook can name them without loading it.
"""

import signal
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from casebook.experiments import progress
from casebook.ipc_zeroing.cartpole import SameStart, Trainer
from devsafe.sanitizer import SanitizerError

# Given the policy and its device, starts a collector. Gives it, and the function that sends new weights.
MakeCollector = Callable[[nn.Module, str], tuple[Any, Callable[[], Any]]]


def as_actor(policy: nn.Module) -> nn.Module:
    from tensordict.nn import TensorDictModule

    return TensorDictModule(policy, in_keys=["observation"], out_keys=["action", "weights"])


def _make_env(start: int) -> Any:
    from torchrl.envs import GymWrapper

    return GymWrapper(SameStart(start), categorical_action_encoding=True)


def environments(workers: int) -> list[Callable[[], Any]]:
    return [partial(_make_env, index) for index in range(workers)]


def train(make_collector: MakeCollector, device: str, *, rounds: int, seed: int) -> dict[str, Any]:
    """The job's history, as cartpole.reference gives it, with the warnings and any error that ended it."""
    import torchrl

    history = {"torchrl": torchrl.__version__, "error": None, "returns": [], "sent": [], "acted_with": []}
    trainer = Trainer(device, seed)
    with warnings.catch_warnings(record=True) as caught:
        try:
            _loop(make_collector, trainer, rounds, history)
        except SanitizerError:
            raise
        except RuntimeError as error:
            # The cause says more, unless it is the bare EOFError of a worker that has died.
            message = str(error.__cause__ or "").strip() or str(error)
            history["error"] = message.partition("\n")[0]
    return history | {"ended": trainer.tensors(), "warnings": [str(warning.message) for warning in caught]}


def _loop(make_collector: MakeCollector, trainer: Trainer, rounds: int, history: dict[str, Any]) -> None:
    progress("starting the workers")
    collector, send = make_collector(trainer.policy, trainer.device)
    processes = list(collector.procs)
    try:
        history["started"] = trainer.tensors()
        for number, batch in zip(range(1, rounds + 1), collector, strict=False):
            progress(f"round {number} of {rounds}")
            history["returns"].append(
                (batch["next", "done"].squeeze(-1).to(torch.uint8).argmax(-1) + 1).tolist()
            )
            history["acted_with"].append(batch["weights"].clone().numpy())
            history["sent"].append(parameters_to_vector(trainer.policy.parameters()).detach().cpu().numpy())
            trainer.learn(batch["observation"])
            send()
    finally:
        collector.shutdown()
    for process in processes:
        process.join()
        # TorchRL gives a worker one second to exit, and then terminates it.
        assert process.exitcode in (0, -signal.SIGTERM), f"a worker ended with status {process.exitcode}"


def is_sound(history: dict[str, Any], reference: dict[str, Any]) -> bool:
    """Starting the workers left the trainer alone, and they played every frame with that round's weights."""
    if history["error"]:
        return False
    unharmed = all(
        np.array_equal(history["started"][name], old) for name, old in reference["started"].items()
    )
    rounds = zip(history["acted_with"], history["sent"], strict=True)
    return unharmed and all((held == sent).all() for held, sent in rounds)


def learns_like(history: dict[str, Any], reference: dict[str, Any]) -> bool:
    """The same returns and final weights. A real GPU's rounding is enough to change them."""
    ended = reference["ended"].items()
    same_weights = all(np.allclose(history["ended"][name], tensor, atol=1e-6) for name, tensor in ended)
    return same_weights and history["returns"] == reference["returns"]
