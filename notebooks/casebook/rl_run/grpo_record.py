"""Runs `python grpo.py ARGUMENTS` against a Ray that is already up, and records what it prints.

Under `devsafe sim`: python -m casebook.rl_run.grpo_record FILE [ARGUMENTS]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from casebook import results
from casebook.folders import NOTEBOOKS
from casebook.local_ray import local_ray
from casebook.rl_run.grpo_runs import History
from devsafe import sim


def run_script(arguments: list[str]) -> History:
    with local_ray(num_cpus=0, num_gpus=len(sim.stats())) as ray:
        env = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        printed = subprocess.check_output(
            [sys.executable, NOTEBOOKS / "grpo.py", *arguments], env=env, text=True
        )
    rows = [line.split() for line in printed.splitlines() if line.startswith("step ")]
    return [dict(zip(words[::2], map(float, words[1::2]), strict=True)) for words in rows]


if __name__ == "__main__":
    target, *arguments = sys.argv[1:]
    steps = run_script(arguments)
    launcher = f"PYTHONPATH=notebooks devsafe sim --devices {len(sim.stats())} --"
    result = {
        "format": 1,
        "command": f"{launcher} python -m casebook.rl_run.grpo_record {' '.join(sys.argv[1:])}",
        "hardware": "simulated",
        "versions": results.versions("ray", "tensordict", "transformers"),
        "tables": {
            "steps": [{name: value for name, value in row.items() if name != "seconds"} for row in steps],
            "GPUs": [{"peak_bytes": gpu.peak_bytes} for gpu in sim.stats()],
        },
    }
    Path(target).write_text(json.dumps(result, indent=1) + "\n")
