"""Programs that drive TorchRL's collectors through WeightScheme: python -m tests.sim.integrations.collectors NAME"""

import copy
import os
import sys
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import GymEnv, TransformedEnv
from torchrl.envs.transforms import RewardScaling

import devsafe
from devsafe.integrations.torchrl import WeightScheme

PENDULUM = partial(GymEnv, "Pendulum-v1")


class Network(nn.Module):
    """Each kind of state changes the action."""

    def __init__(self, device):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.second.weight = self.first.weight
        self.register_buffer("saved", torch.rand(3))
        self.register_buffer("unsaved", torch.rand(3), persistent=False)
        self.shift = 0.0
        self.to(device)

    def forward(self, observation):
        hidden = self.second(self.first(observation * self.saved + self.unsaved))
        return (self.head(hidden) * getattr(self, "plain", 1) / 8 + self.shift).tanh()

    def get_extra_state(self):
        return self.shift

    def set_extra_state(self, shift):
        self.shift = shift


def make_policy(device):
    return TensorDictModule(Network(device), in_keys=["observation"], out_keys=["action"])


def train(policy, *, unsaved=True, shift=True):
    network = policy.module
    for tensor in (*network.parameters(), network.saved):
        tensor.detach().copy_(torch.rand(tensor.shape) - 0.5)
    if unsaved:
        network.unsaved = network.unsaved + 0.25
    if shift:
        network.shift += 0.05


def snapshot(policy):
    """A reference on the CPU, which nothing that happens to a card can change."""
    network = copy.deepcopy(policy.module).cpu()
    if hasattr(network, "plain"):
        network.plain = network.plain.cpu()
    return network


def acted(network, batch):
    """For each frame, whether its action is this network's."""
    return torch.isclose(batch["action"], network(batch["observation"]), atol=1e-5).squeeze(-1)


def collect(kind, workers, *policy, env=PENDULUM, **options):
    options.setdefault("weight_sync_schemes", {"policy": WeightScheme()})
    hosts = {"env_device": "cpu", "storing_device": "cpu"}
    return kind([env] * workers, *policy, frames_per_batch=8, track_policy_version=True, **hosts, **options)


def shared_files():
    return os.listdir(os.environ["DEVSAFE_SHM_DIR"])


def every_kind_of_update():
    """One worker shares the trainer's card, and the other has the second."""
    policy, scheme = make_policy("cuda:0"), WeightScheme()
    policy.module.plain = torch.full((1,), 0.5, device="cuda:0")
    expected = snapshot(policy)
    options = {"policy_device": ["cuda:0", "cuda:1"], "weight_sync_schemes": {"policy": scheme}}
    collector = collect(MultiSyncCollector, 2, policy, **options)
    batches = iter(collector)
    assert acted(expected, next(batches)).all()
    assert policy.module.plain.item() == 0.5

    other = copy.deepcopy(policy)
    updates = [
        (policy, {}, lambda: None),
        (other, {}, lambda: other),
        (other, {"unsaved": False}, other.state_dict),
        (other, {"shift": False}, lambda: TensorDict.from_module(other).cpu()),
        (other, {"shift": False}, lambda: TensorDict.from_module(other, as_module=True)),
        *[(policy, {}, lambda: None)] * 10,
    ]
    for version, (source, changes, argument) in enumerate(updates, 1):
        train(source, **changes)
        expected = snapshot(source)
        collector.update_policy_weights_(argument())
        train(source, unsaved=False, shift=False)  # Workers must not see this.
        batch = next(batches)
        assert acted(expected, batch).all(), version
        assert batch["next", "policy_version"].unique().tolist() == [version] == [collector.policy_version]

    collector.update_policy_weights_(worker_ids=1)
    batch = next(batches)
    assert acted(expected, batch[0]).all() and acted(snapshot(policy), batch[1]).all()

    with pytest.raises(ValueError, match="from 0 to 1"):
        collector.update_policy_weights_(worker_ids=[0, 2])
    with pytest.raises(ValueError, match="workers' numbers"):
        collector.update_policy_weights_(worker_ids=torch.device("cuda:0"))
    with pytest.raises(TypeError, match="worker_ids="):
        collector.update_policy_weights_({0: policy, 1: other})
    incomplete = other.state_dict()
    del incomplete["module.head.bias"]
    with pytest.raises(devsafe.DevsafeError, match=r"(?s)Worker 0 .*module\.head\.bias: missing.*Worker 1"):
        collector.update_policy_weights_(incomplete)
    assert acted(expected, next(batches)[0]).all(), "a refused update writes nothing"
    collector.update_policy_weights_()
    assert acted(snapshot(policy), next(batches)).all()
    with pytest.raises(devsafe.DevsafeError, match="one collector"):
        collect(MultiSyncCollector, 2, policy, **options)

    collector.procs[1].kill()
    with pytest.raises(devsafe.DevsafeError, match="Worker 1 has ended with exit code -9"):
        collector.update_policy_weights_()
    assert shared_files()
    collector.shutdown()
    assert not shared_files()
    with pytest.raises(devsafe.DevsafeError, match="no running collector"):
        collector.update_policy_weights_()


def asynchronous():
    """The factory builds on the CPU, so TorchRL replaces its policy by a copy."""
    policy = make_policy("mps")
    factory = partial(make_policy, "cpu")
    collector = collect(MultiAsyncCollector, 1, policy, policy_factory=factory, policy_device="mps")
    history, seen = [snapshot(policy)], set()
    for batch in collector:
        for frame in batch.unbind(0):
            version = int(frame["next", "policy_version"])
            # TorchRL stamps a frame after the action, so an update can land between the two.
            allowed = [history[version]]
            if version and version not in seen:
                allowed += history[max(seen, default=0) : version]
            assert any(acted(network, frame) for network in allowed), version
            seen.add(version)
        if len(seen) > 5:
            break
        train(policy)
        history.append(snapshot(policy))
        collector.update_policy_weights_()
    collector.shutdown()
    assert not shared_files()


def scaled_pendulum():
    return TransformedEnv(PENDULUM(), RewardScaling(loc=0.0, scale=1.0))


def factory_alone():
    """With a second scheme, for a module that only the workers have."""
    policy = make_policy("cpu")
    with pytest.raises(TypeError, match="needs a MultiSyncCollector"):
        Collector(PENDULUM, policy, frames_per_batch=8, weight_sync_schemes={"policy": WeightScheme()})
    schemes = {"policy": WeightScheme(), "env.transform[0]": WeightScheme()}
    options = {"policy_factory": partial(make_policy, "cpu"), "weight_sync_schemes": schemes}
    collector = collect(MultiSyncCollector, 1, env=scaled_pendulum, **options)
    with pytest.raises(devsafe.DevsafeError, match="Pass the weights"):
        collector.update_policy_weights_()
    constant = RewardScaling(loc=7.0, scale=0.0)
    collector.update_policy_weights_(weights_dict={"policy": policy, "env.transform[0]": constant})
    batch = next(iter(collector))
    assert acted(policy.module, batch).all()
    assert batch["next", "reward"].sub(7).abs().max() < 0.001
    collector.shutdown()
    assert not shared_files()

    narrow = make_policy("cpu")
    narrow.module.head = nn.Linear(3, 2)
    with pytest.raises(devsafe.WeightMismatchError, match=r"module\.head\.weight"):
        collect(MultiSyncCollector, 1, narrow, policy_factory=partial(make_policy, "cpu"))
    assert not shared_files()


if __name__ == "__main__":
    torch.manual_seed(0)
    try:
        globals()[sys.argv[1]]()
    finally:
        # After a failed assertion, Python would wait for the workers for ever.
        for process in torch.multiprocessing.active_children():
            process.kill()
