"""notebooks/grpo.py, the job that readers copy."""

from tests.processes import run_script

SCRIPT = """
from casebook.local_ray import join_ray
import tempfile, torch
import grpo

with join_ray(), tempfile.TemporaryDirectory() as folder:
    grpo.write_checkpoint("", folder)
    trainer, rollout = grpo.Trainer(folder, 0.1), grpo.Rollout(folder)
    batch = grpo.questions(torch.Generator().manual_seed(0))
    weights = trainer.weights()
    first, second = rollout.generate(weights, batch), rollout.generate(weights, batch)
    assert (first == second).all()

    grpo.score(first)
    trainer.update(first)
    third = rollout.generate(trainer.weights(), batch)
    assert (third == grpo.sample(trainer.policy, batch)).all()
    assert not torch.equal(third["log_probs"], first["log_probs"])
    trainer.close()
"""


def test_a_rollout_generates_twice_from_one_version(tmp_path, shared_ray):
    run_script(tmp_path, SCRIPT, env=shared_ray, timeout=120)


MAIN = """
from casebook.local_ray import join_ray
from casebook.forked_workers import forked_workers
import grpo

if __name__ == "__main__":
    with forked_workers(["transformers.models.gpt2.modeling_gpt2"]) as python, join_ray(python=python):
        assert grpo.card_share(8)["resources"] == {"NPU": 0.5}
        history = grpo.main("", steps=6, workers=1, lr=0.01)
    assert history[-1]["reward"] > history[0]["reward"]
    assert all(abs(step["kl"]) < 1e-5 for step in history)
"""


def test_the_scripts_own_actors_learn_on_policy(tmp_path, shared_ray):
    run_script(tmp_path, MAIN, env=shared_ray, sim="--backend npu --devices 4", timeout=300)
