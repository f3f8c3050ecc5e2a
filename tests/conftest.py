import gc
import json
import os
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.processes import start

# Tests run many processes on few cores, where thread pools only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")

if sys.platform == "linux":
    import resource

    # ray.init would raise this limit, and the fork server serves only programs that have kept its limits.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# In a process of its own, so that pytest's stays free of Ray's threads and variables.
RAY_HEAD = """
import json, os, sys
from casebook.local_ray import shared_ray

os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")  # No job would use them.
with shared_ray(num_cpus=2, num_gpus=2, resources={"NPU": 4}, log_to_driver=False) as variables:
    print(json.dumps(variables), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="session")
def shared_ray():
    """The `env` with which a script can call `casebook.local_ray.join_ray`, for 2 CPUs, 2 GPUs and 4 NPUs."""
    with start("-c", RAY_HEAD, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        yield json.loads(head.stdout.readline())
        head.communicate()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would otherwise walk through all of torch, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """For `--dist loadgroup`: the tests that share Ray go to one worker, and so do the others of each file."""
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        group = f"{item.path.parent.name}.{item.path.stem}"
        if "shared_ray" in item.fixturenames:
            group = "ray"
        item.add_marker(pytest.mark.xdist_group(group))
