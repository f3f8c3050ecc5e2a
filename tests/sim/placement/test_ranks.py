"""Ranks under real torchrun and real Ray, judged by the simulator's own record of each physical card."""

import json
import sys

import pytest
import torch

from tests.checkpoints import LAYOUTS, weights
from tests.processes import run, run_script

RANK = """
import json, os, sys, torch, devsafe, devsafe.sim

loaded = devsafe.load(sys.argv[1])
(card,) = {devsafe.sim.card_of(tensor) for tensor in loaded.values() if tensor.numel()}
touched = [number for number, stats in enumerate(devsafe.sim.stats()) if stats.peak_bytes]
with open(f"{sys.argv[1]}/rank{os.environ['RANK']}", "w") as file:
    json.dump([str(devsafe.resolve_device()), card, 0 in touched], file)
"""

RAY = """
    import json, os
    from concurrent.futures import ThreadPoolExecutor
    from tests.ray_nodes import ray_job
    import devsafe, devsafe.sim

    job = json.loads(os.environ["JOB"])

    class Worker:
        def report(self):
            with ThreadPoolExecutor(1) as pool:
                device = pool.submit(devsafe.resolve_device).result()
            assert device == devsafe.resolve_device()
            tensor = devsafe.load(job["checkpoint"])["embed.weight"]
            assert tensor.device == device
            ids = ray.get_runtime_context().get_accelerator_ids()[job["resource"]]
            return {"device": str(device), "ids": ids, "card": devsafe.sim.card_of(tensor)}

    def asking(count):
        return {"num_gpus": count} if job["resource"] == "GPU" else {"resources": {job["resource"]: count}}

    def start(count, noset):
        variables = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_" + job["mask"]: str(noset)}}
        return ray.remote(Worker).options(num_cpus=0, runtime_env=variables, **asking(count)).remote()

    # Every worker inherits this stale rank, which must lose to Ray's assignment.
    stale = {"LOCAL_RANK": "1"}
    if "cards" in job:
        cluster = ray_job(num_cpus=0, env=stale, **asking(job["cards"]))
    else:
        cluster = ray_job(env=stale)
    with cluster as ray:
        workers = [start(*worker) for worker in job["workers"]]
        reports = ray.get([worker.report.remote() for worker in workers])
        touched = [number for number, stats in enumerate(devsafe.sim.stats()) if stats.peak_bytes]
        result = {"workers": reports, "driver": str(devsafe.resolve_device()), "touched": touched}
    with open(job["checkpoint"] + "/result", "w") as file:
        json.dump(result, file)
"""


@pytest.fixture
def checkpoint(tmp_path):
    return LAYOUTS["folder"](tmp_path, weights())


def under_ray(checkpoint, sim, env, **job):
    run_script(
        checkpoint, RAY, sim=sim, env={**env, "JOB": json.dumps({"checkpoint": str(checkpoint), **job})}
    )
    return json.loads((checkpoint / "result").read_text())


def test_torchrun_inside_srun_under_a_reordered_mask(checkpoint):
    (checkpoint / "rank.py").write_text(RANK)
    env = {"CUDA_VISIBLE_DEVICES": "3,1", "SLURM_LOCALID": "0", "SLURM_TRES_PER_TASK": "gres/gpu=2"}
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [
        sys.executable,
        *torchrun.split(),
        "--local-addr",
        "127.0.0.1",
        checkpoint / "rank.py",
        checkpoint,
    ]
    # Even on loopback, torchrun sends a DNS query unless the resolver is told to make none.
    env |= {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
    run("-m", "devsafe", "sim", "--devices", "4", "--", *command, env=env, fresh=True)
    reports = [json.loads((checkpoint / f"rank{rank}").read_text()) for rank in range(2)]
    assert reports == [["cuda:0", 3, False], ["cuda:1", 1, False]]


def test_ray_under_a_starting_mask_with_and_without_noset(checkpoint):
    """ISEEKYAN/mbridge#151, in both modes. Ray's ids are entries of the mask, not indices."""
    mask = ["3", "1", "2"]
    env = {"CUDA_VISIBLE_DEVICES": ",".join(mask)}
    job = {"resource": "GPU", "mask": "CUDA_VISIBLE_DEVICES", "cards": 3}
    result = under_ray(checkpoint, "--devices 4", env, workers=[(1, 1), (1, 1), (1, 0), (0, 0)], **job)
    *seeing_all, narrowed, without_card = result["workers"]
    for worker in seeing_all:
        assert worker["device"] == f"cuda:{mask.index(worker['ids'][0])}"
    assert narrowed["device"] == "cuda:0"
    assert all([str(worker["card"])] == worker["ids"] for worker in [*seeing_all, narrowed])
    assert without_card == {"device": "cpu", "ids": [], "card": None}
    assert result["touched"] == [1, 2, 3]
    # Ray assigns nothing to a driver, so it follows its local rank.
    assert result["driver"] == "cuda:1"


def test_ray_on_npus_with_noset_and_two_cards_each(checkpoint, shared_ray):
    job = {"resource": "NPU", "mask": "ASCEND_RT_VISIBLE_DEVICES"}
    result = under_ray(checkpoint, "--backend npu --devices 4", shared_ray, workers=[(2, 1), (2, 1)], **job)
    firsts = [min(map(int, worker["ids"])) for worker in result["workers"]]
    assert [(worker["device"], worker["card"]) for worker in result["workers"]] == [
        (f"npu:{first}", first) for first in firsts
    ]
    assert result["touched"] == sorted(firsts)


TOLD = """
    import json, os
    from tests.ray_nodes import ray_job
    import devsafe

    def ask(own):
        os.environ.update(own)
        try:
            return str(devsafe.resolve_device())
        except devsafe.DeviceResolutionError as error:
            return str(error)

    class Server:
        def ask(self, own):
            return ask(own)

    with ray_job() as ray:
        def actor(**variables):
            return ray.remote(Server).options(num_cpus=0, runtime_env={"env_vars": variables}).remote()

        both, plain = actor(CUDA_VISIBLE_DEVICES="0,1"), actor()
        one = actor(CUDA_VISIBLE_DEVICES="1")
        task = ray.remote(num_cpus=0, max_calls=1)(ask)
        questions = [
            (plain.ask, {}),
            (plain.ask, {"CUDA_VISIBLE_DEVICES": "1"}),
            (one.ask, {}),
            (both.ask, {}),
            (both.ask, {"LOCAL_RANK": "1"}),
            (task, {"CUDA_VISIBLE_DEVICES": "1"}),
        ]
        print(json.dumps([ray.get(call.remote(own)) for call, own in questions]))
"""


def test_ray_workers_that_ask_for_no_gpu_and_are_told_theirs(tmp_path, shared_ray):
    """verl's vLLM server sets its own mask."""
    out = run_script(tmp_path, TOLD, sim="--devices 2", env=shared_ray).stdout
    untold, own_mask, given_one, given_two, as_advised, task = json.loads(out.splitlines()[-1])
    assert [untold, own_mask, given_one, as_advised] == ["cpu", "cuda:0", "cuda:0", "cuda:1"]
    assert "LOCAL_RANK" in given_two and "runtime_env" in task


@pytest.mark.parametrize("backend", ["npu", "mps"])
def test_every_layout_on_a_small_card_of_another_backend(tmp_path, backend):
    for number, write in enumerate(LAYOUTS.values()):
        (tmp_path / str(number)).mkdir()
        write(tmp_path / str(number), weights())
    (tmp_path / "big").mkdir()
    LAYOUTS["folder"](tmp_path / "big", {key: torch.ones(2**20) for key in "abc"})
    source = f"""
        import pytest, torch, devsafe, devsafe.sim
        from tests.checkpoints import LAYOUTS, assert_same, weights

        assert devsafe.resolve_device() == torch.device("{backend}:0")
        with pytest.raises(devsafe.CheckpointError, match="too big for the memory of {backend}:0.*12,582,912 bytes"):
            devsafe.load("big")
        (card,) = devsafe.sim.stats()
        assert card.bytes == 0
        for number in range(len(LAYOUTS)):
            assert_same(devsafe.load(str(number), "{backend}"), weights(), "{backend}:0")
            assert_same(devsafe.load(str(number), keys=["mask"]), dict(mask=weights()["mask"]), "{backend}:0")
    """
    run_script(tmp_path, source, sim=f"--backend {backend} --devices 1 --memory 10MiB", cwd=tmp_path)
