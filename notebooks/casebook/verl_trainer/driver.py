"""The process that submits verl's job to Ray."""

import os
import sys
from pathlib import Path

from casebook.folders import examples
from casebook.forked_workers import forked_workers
from casebook.local_ray import join_ray


def verl_trainer(folder: Path, settings: list[str]) -> list[dict[str, float]]:
    sys.path += [str(examples()), str(folder)]
    import verl_grpo

    env = verl_grpo.environment(folder)
    env["PYTHONPATH"] += f"{os.pathsep}{folder}"
    env["VERL_USE_EXTERNAL_MODULES"] += ",verl_plugin"
    # verl asks for a GPU as it is imported. NVML answers without starting CUDA, which no fork could then use.
    env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ.update(env)
    os.dup2(2, 1)  # verl prints pages, which are wanted only if it fails.

    def job() -> list[dict[str, float]]:
        verl_grpo.write_task(folder)
        keep_weights = f"+actor_rollout_ref.rollout.engine_kwargs.host.save_to={folder}"
        return verl_grpo.train(folder, [keep_weights, *settings])

    imports = ["casebook.verl_trainer.preload"]
    with forked_workers(imports) as python, join_ray(env=env, python=python) as ray:
        return ray.get(ray.remote(max_retries=0)(job).remote())  # A worker has imported verl already.
