"""What state_dict() holds arrives or is refused by name, and a mapping that has gone stale is reported."""

import warnings

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from devsafe import DevsafeError, WeightPublisher, WeightSubscriber
from tests.library.weights import sync

pytestmark = pytest.mark.usefixtures("shm_folder")


def network():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("mean", torch.zeros(2), persistent=False)
    return model


def saving(make):
    def add_hook(model):
        def hook(module, state, prefix, metadata):
            state[prefix + "mean"] = make(module)

        model.register_state_dict_post_hook(hook)

    return add_hook


LATE_STATE = {
    "made persistent": lambda model: model.register_buffer("mean", torch.ones(2)),
    "a number": saving(lambda module: 3.0),
    "a tensor that is no buffer": saving(lambda module: torch.ones(2)),
    "an empty one": saving(lambda module: torch.ones(0)),
    "a non-persistent buffer": saving(lambda module: module.mean),
    "a container": saving(lambda module: [torch.ones(2)]),
}


@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
@pytest.mark.parametrize("change", LATE_STATE)
def test_state_that_appears_later_is_refused_by_name(change, side):
    models = network(), network()
    with WeightPublisher(models[0]) as publisher, WeightSubscriber(publisher.name, models[1]) as subscriber:
        assert publisher.publish() == subscriber.pull()
        LATE_STATE[change](models[side])
        with pytest.raises(DevsafeError, match="mean"):
            publisher.publish(), subscriber.pull()
        assert subscriber.version == 1


class Averaging(nn.Linear):
    average = None

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight"] = self.weight.half() if self.average is None else self.average


def test_a_hook_may_cast_a_parameter_but_not_replace_it():
    source, target = Averaging(2, 2), Averaging(2, 2)
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert publisher.publish() == subscriber.pull() and target.weight.equal(source.weight)
        source.average = torch.zeros(2, 2)
        with pytest.raises(DevsafeError, match="weight is in state_dict"):
            publisher.publish()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM, nn.GRU, nn.GRUCell, nn.RNNCell])
def test_packed_quantized_weights_are_refused_by_name(kind):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LayerNorm(4), kind(4, 4)), {kind})
    with pytest.raises(DevsafeError, match=r"1\.\S+ is in state_dict"):
        WeightPublisher(model)


def torchrl_loss():
    from torchrl.data import OneHot
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss

    return DQNLoss(QValueActor(nn.Linear(3, 2), spec=OneHot(2)), action_space="one-hot", delay_value=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        torchrl_loss,
        lambda: TensorDictModule(nn.Linear(2, 2), ["x"], ["y"]),
        lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2)),
        lambda: nn.LSTM(2, 2),
    ],
)
def test_modules_with_hooks_of_their_own_arrive_whole(make):
    source, target = make(), make()
    sync(source, target)
    tensors = [{k: v for k, v in m.state_dict().items() if torch.is_tensor(v)} for m in (source, target)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_a_load_hook_gets_a_warning_whose_advice_works():
    source, target, cache = nn.Linear(2, 2), nn.Linear(2, 2), []
    target.register_load_state_dict_post_hook(lambda module, _: cache.append(module.weight.clone()))
    with WeightPublisher(source) as publisher:
        with pytest.warns(UserWarning, match="does not run") as said:
            WeightSubscriber(publisher.name, target)
        advised = eval(str(said[0].message).split("`")[1], {"model": target})
        assert publisher.publish() == WeightSubscriber(publisher.name, advised).pull()
    assert cache[0].equal(source.weight)


PARTINGS = {
    "there and back": lambda model: model.double().float(),
    "assigned": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "a new buffer": lambda model: setattr(model[1], "running_mean", torch.ones(2)),
}


@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
@pytest.mark.parametrize("view", [nn.Module.state_dict, TensorDict.from_module])
@pytest.mark.parametrize("parting", PARTINGS)
def test_a_mapping_that_has_parted_from_its_model_gets_a_warning(parting, view, side):
    models = network(), network()
    for model in models:
        del model.mean
    ends, another_alias = list(models), models[side].state_dict()
    ends[side] = view(models[side])
    with WeightPublisher(ends[0]) as publisher, WeightSubscriber(publisher.name, ends[1]) as subscriber:
        with warnings.catch_warnings(action="error"):
            models[side][0].weight.data += 1
            assert publisher.publish() == subscriber.pull()
        PARTINGS[parting](models[side])
        with pytest.warns(UserWarning, match="no longer alias the model.*Pass the module"):
            assert publisher.publish() == subscriber.pull()
    assert another_alias


def test_no_warning_for_a_mapping_that_is_refreshed_or_has_outlived_its_model():
    model = network()
    state = model.state_dict()
    with warnings.catch_warnings(action="error"), WeightPublisher(state) as publisher:
        model.double().float()
        state.update(model.state_dict())
        assert publisher.publish() == 1
        state.update({key: value.clone() for key, value in state.items()})
        assert publisher.publish() == 2
        del model
        assert publisher.publish() == 3
