"""Makes this process a miles actor: one rank, with no parallelism, and a Ray to fetch batches from."""

import contextlib
import logging
import os
import sys
import warnings
from argparse import Namespace

import torch

from casebook.experiments import OFFLINE
from casebook.local_ray import join_ray
from casebook.ray_jobs import Cluster
from devsafe import lab

RELEASE = "miles-rl==0.0.2"
_CLUSTER, _JOB = Cluster(gpus=0, npus=0), contextlib.ExitStack()

# The command-line options that ingest and the two losses read. In true-on-policy mode they need no Megatron.
ARGS = Namespace(
    true_on_policy_mode=True,
    qkv_format="thd",
    rollout_temperature=1.0,
    log_probs_chunk_size=-1,
    allgather_cp=False,
    advantage_estimator="ppo",
    eps_clip=0.2,
    eps_clip_high=0.2,
    value_clip=0.2,
    entropy_coef=0,
    use_kl_loss=True,
    kl_loss_type="low_var_kl",
    kl_loss_coef=0.01,
    use_unbiased_kl=False,
    use_rollout_logprobs=False,
    use_opsm=False,
    use_tis=False,
    get_mismatch_metrics=False,
    calculate_per_token_loss=False,
)


def start() -> None:
    """After this, miles and ray can be imported. Ray ends with the process."""
    sys.path += [str(lab.release_folder(release)) for release in (RELEASE, "httpx==0.28.1")]
    with _CLUSTER.running() as variables:
        os.environ.update(OFFLINE | variables)
    # Requests for ipywidgets, Ray's address, and the routing tables, which nothing here writes to.
    warnings.filterwarnings("ignore", "IProgress not found|The given NumPy array is not writable")
    for name in ("ray.widgets.util", "ray._private.worker"):
        logging.getLogger(name).setLevel(logging.WARNING)
    import ray
    from miles.backends.training_utils import parallel

    if not ray.is_initialized():
        _JOB.enter_context(join_ray())
    alone = parallel.GroupInfo(rank=0, size=1, group=None)
    parallel.set_parallel_state(parallel.ParallelState(*[alone] * 7))
    torch.compiler.set_stance("force_eager")  # Compiling miles' helpers takes longer than the whole notebook.
