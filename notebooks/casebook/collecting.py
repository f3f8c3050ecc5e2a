"""The CartPole job on TorchRL's multi-process collector, with its own weight sync or with devsafe's.

TorchRL is imported inside the functions, so that a notebook can name them without loading it.
"""

import contextlib
import signal
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import devsafe
from casebook.cartpole import STEPS, Policy, SameStart, Trainer
from devsafe.sanitizer import Report, SanitizerError, sanitize

Sync = Callable[[Policy, str, int], contextlib.AbstractContextManager[tuple[Any, Callable[[], Any]]]]


def as_actor(policy: Policy) -> nn.Module:
    from tensordict.nn import TensorDictModule

    return TensorDictModule(policy, in_keys=["observation"], out_keys=["action", "weights"])


def make_env(start: int) -> Any:
    from torchrl.envs import GymWrapper

    return GymWrapper(SameStart(start), categorical_action_encoding=True)


@contextlib.contextmanager
def start_collector(device: str, workers: int, **policy: Any) -> Iterator[Any]:
    from torchrl.collectors import MultiSyncCollector

    collector = MultiSyncCollector(
        [partial(make_env, index) for index in range(workers)],
        frames_per_batch=STEPS * workers,
        reset_at_each_iter=True,
        policy_device=device,
        env_device="cpu",
        storing_device="cpu",
        **policy,
    )
    processes = list(collector.procs)
    try:
        yield collector
    finally:
        collector.shutdown()
    for process in processes:
        process.join()
        # TorchRL gives a worker one second to exit, and then terminates it.
        assert process.exitcode in (0, -signal.SIGTERM), f"a worker ended with status {process.exitcode}"


@contextlib.contextmanager
def torchrl_sync(policy: Policy, device: str, workers: int) -> Iterator[Any]:
    with start_collector(device, workers, policy=as_actor(policy)) as collector:
        yield collector, collector.update_policy_weights_


def subscribed_actor(name: str, device: str) -> nn.Module:
    policy = Policy().to(device)
    subscriber = devsafe.WeightSubscriber(name, policy)

    def pull(*_: Any) -> None:
        subscriber.pull()

    policy.register_forward_pre_hook(pull)
    return as_actor(policy)


@contextlib.contextmanager
def devsafe_sync(policy: Policy, device: str, workers: int) -> Iterator[Any]:
    with devsafe.WeightPublisher(policy) as publisher:
        publisher.publish()
        factory = partial(subscribed_actor, publisher.name, device)
        with start_collector(device, workers, policy_factory=factory, weight_sync_schemes={}) as collector:
            yield collector, publisher.publish


def train(sync: Sync, device: str, *, workers: int, rounds: int, seed: int) -> dict[str, Any]:
    import torchrl

    trainer, returns, acted_with = Trainer(device, seed), [], []
    with (
        warnings.catch_warnings(record=True) as caught,
        sync(trainer.policy, device, workers) as (collector, send),
    ):
        started = trainer.tensors()
        for _, batch in zip(range(rounds), collector, strict=False):
            returns.append((batch["next", "done"].squeeze(-1).to(torch.uint8).argmax(-1) + 1).tolist())
            acted_with.append(batch["weights"].clone().numpy())
            trainer.learn(batch["observation"])
            send()
    return {
        "torchrl": torchrl.__version__,
        "started": started,
        "returns": returns,
        "acted_with": acted_with,
        "ended": trainer.tensors(),
        "warnings": [str(warning.message) for warning in caught],
    }


def attempt(sync: Sync, device: str, **job: int) -> tuple[str, str]:
    """The error that ends the job, and its cause."""
    try:
        train(sync, device, **job)
    except RuntimeError as error:
        return str(error), str(error.__cause__)
    raise AssertionError("The job was expected to fail, and it ran to its end.")


def sanitized(sync: Sync, device: str, **job: int) -> tuple[Report, dict[str, Any] | None]:
    """The sanitizer's report on the job, and the job's result unless the sanitizer stopped it."""
    result = None
    with sanitize(raises=False) as report, contextlib.suppress(SanitizerError):
        result = train(sync, device, **job)
    return report, result
