"""What state_dict() holds arrives or is refused by name, and so is a mapping that has gone stale."""

import copy
import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from devsafe import DevsafeError, WeightPublisher, WeightSubscriber
from tests.library.weights.peers import Counted, held, step, sync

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


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_linear_layer_arrives_through_its_own_overrides():
    source, target = (
        torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))) for _ in range(2)
    )
    sync(source, target)
    assert target(torch.ones(1, 4)).equal(source(torch.ones(1, 4)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.GRUCell, nn.RNNCell])
def test_packed_quantized_weights_are_refused_by_name(kind):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LayerNorm(4), kind(4, 4)), {kind})
    with pytest.raises(DevsafeError, match=r"1\.\S+ .*add_safe_globals"):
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


@pytest.mark.parametrize("late", ["hook", "override"])
def test_what_customises_loading_later_is_run(late):
    source, target, seen = nn.Linear(2, 2), nn.Linear(2, 2), []
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert publisher.publish() == subscriber.pull()
        if late == "hook":
            target.register_load_state_dict_post_hook(lambda *_: seen.append(1))
        else:
            target._load_from_state_dict = lambda *_: seen.append(1)
        assert publisher.publish() == subscriber.pull()
    assert seen == [1]


PARTINGS = {
    "there and back": lambda model: model.double().float(),
    "assigned": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "a new buffer": lambda model: setattr(model[1], "running_mean", torch.ones(2)),
}
VIEWS = {
    "state_dict": nn.Module.state_dict,
    "a plain dict": lambda model: dict(model.state_dict()),
    "data": lambda model: TensorDict.from_module(model).data,
    "parameters and buffers": TensorDict.from_module,
}


@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
@pytest.mark.parametrize(
    ("view", "parting"),
    [*itertools.product(list(VIEWS)[:3], PARTINGS), ("parameters and buffers", "there and back")],
)
def test_a_mapping_that_has_parted_from_its_model_raises(parting, view, side):
    models = network(), network()
    for model in models:
        del model.mean
        model[0].tied = model[0].weight
    ends = list(models)
    ends[side] = VIEWS[view](models[side])
    with WeightPublisher(ends[0]) as publisher, WeightSubscriber(publisher.name, ends[1]) as subscriber:
        models[side][0].weight.data += 1
        assert publisher.publish() == subscriber.pull()
        PARTINGS[parting](models[side])
        for _ in range(2):
            with pytest.raises(DevsafeError, match=r"no longer.*model\.state_dict"):
                publisher.publish(), subscriber.pull()
        assert subscriber.version == 1


def test_a_mapping_that_is_refreshed_or_has_tensors_of_its_own_goes_on():
    model = network()
    state = model.state_dict()
    with WeightPublisher(state) as publisher:
        model.double().float()
        state.update(model.state_dict())
        assert publisher.publish() == 1
        state.update({key: value.clone() for key, value in state.items()})
        assert publisher.publish() == 2
        del model
        assert publisher.publish() == 3


def test_a_state_dict_with_extra_state_is_refused_and_the_advice_works():
    source, target = Counted(), Counted()
    with pytest.raises(DevsafeError, match=r"extra state .* cannot follow"):
        WeightPublisher(source.state_dict())
    with WeightPublisher(source.state_dict) as publisher:
        with pytest.raises(DevsafeError, match=r"extra state .* cannot follow"):
            WeightSubscriber(publisher.name, target.state_dict())
        step(publisher, source)
        assert WeightSubscriber(publisher.name, target).pull() == held(target) == 1
    sync(
        {"view": torch.arange(4).view(2, 2), "_extra_state": 1},
        {"view": torch.arange(4).view(2, 2), "_extra_state": 0},
    )


def test_without_copy_what_shares_memory_with_another_tensor_is_still_updated():
    source, target, flat = nn.BatchNorm1d(2), nn.BatchNorm1d(2), torch.zeros(2)
    source.running_mean += 1
    sync(*(TensorDict.from_module(model, as_module=True) for model in (source, target)), copy=False)
    assert target.running_mean.tolist() == [1, 1]
    target.running_mean = flat[:]
    sync(source, target, copy=False)
    assert flat.tolist() == [1, 1]


def test_the_advice_for_a_model_on_meta_names_the_buffers_that_no_sync_fills():
    with pytest.raises(DevsafeError, match=r"to_empty.*\['mean'\]"):
        sync(network(), network().to("meta"))
