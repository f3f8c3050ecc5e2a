import pickle
import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file

from devsafe import PeerGoneError, WeightMismatchError
from tests.library.weights.peers import until
from tests.processes import ROOT, run


def simulate(command, shm, *program):
    machine = ["-m", "devsafe", command, "--devices", 3, "--", sys.executable]
    run(*machine, *program, env={"DEVSAFE_SHM_DIR": str(shm)}, timeout=1800, fresh=True)


def test_verls_own_trainer_adopts_it_with_one_setting(tmp_path):
    """FSDP2 on two GPUs and a rollout rank on a third, under the sanitizer."""
    shm = tmp_path / "shm"
    shm.mkdir()
    settings = f"""
        actor_rollout_ref.rollout.checkpoint_engine.backend=devsafe
        trainer.v1.trainer_mode=separate_async
        trainer.v1.separate_async.parameter_sync_step=1
        actor_rollout_ref.hybrid_engine=False
        actor_rollout_ref.rollout.nnodes=1
        actor_rollout_ref.rollout.n_gpus_per_node=1
        actor_rollout_ref.rollout.tensor_model_parallel_size=1
        +actor_rollout_ref.rollout.engine_kwargs.host.save_to={tmp_path}
        actor_rollout_ref.actor.checkpoint.save_contents=[hf_model]
        trainer.default_local_dir={tmp_path}
        trainer.save_freq=1
        trainer.total_training_steps=3
    """
    simulate("check", shm, ROOT / "examples/verl_grpo.py", *settings.split())
    sent = [load_file(tmp_path / f"{step}.safetensors") for step in range(4)]
    for step in 1, 2, 3:
        saved = load_file(tmp_path / f"global_step_{step}/actor/huggingface/model.safetensors")
        assert len(saved) == 12 and sent[step].keys() == saved.keys()
        for name, tensor in saved.items():
            assert torch.equal(sent[step][name].to(tensor.dtype), tensor), f"{name} at step {step}"
        assert not torch.equal(sent[step]["lm_head.weight"], sent[step - 1]["lm_head.weight"])
    until(lambda: not list(shm.iterdir()), seconds=300)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    file = tmp_path_factory.mktemp("outcomes") / "pickle"
    simulate("sim", tmp_path_factory.mktemp("shm"), ROOT / "tests/verl/two_nodes.py", file)
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize(
    ("update", "value", "replicas"),
    [
        ("one node", 10, 1),
        ("a second node joins", 20, 2),
        ("both nodes", 30, 2),
        ("after the error", 50, 2),
        ("the second node leaves", 60, 1),
        ("and comes back", 70, 2),
    ],
)
def test_each_rollout_rank_gets_each_update_on_its_gpu(outcomes, update, value, replicas):
    assert outcomes[update] == [dict.fromkeys("abc", ("cuda", [value, value + 1]))] * replicas


def test_a_changed_layout_reaches_the_driver_as_an_error(outcomes):
    assert isinstance(outcomes["another name"], WeightMismatchError)
    assert "x: missing" in str(outcomes["another name"])


def test_a_rollout_rank_does_not_wait_for_ever(outcomes):
    assert isinstance(outcomes["no time"], PeerGoneError)
    assert "engine_kwargs.devsafe.timeout" in str(outcomes["no time"])


def test_the_docstrings_example():
    """verl is imported first, so that only the entry point can have registered the engine."""
    program = """
        import verl, sys
        from tests.docs.examples import run_example
        run_example(sys.modules["devsafe.integrations.verl"].Engine.__doc__)
    """
    run("-c", textwrap.dedent(program), fresh=True)
