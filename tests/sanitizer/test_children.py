"""`devsafe check` follows every kind of child, on the simulator."""

import pytest

from tests.processes import LOOPBACK, run_script
from tests.sanitizer.checking import check, where

CHILDREN = """
    import multiprocessing, os, signal, subprocess, sys

    def download():
        import torch
        return torch.ones(2, device="cuda").to("cpu", non_blocking=True)

    def repeat():
        download().sum(), "repeated"

    def killed():
        download().sum(), "killed"
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.argv[1:]:
        repeat()
    elif __name__ == "__main__":
        import torch
        for method, target in ("fork", repeat), ("fork", killed), ("spawn", repeat), ("forkserver", repeat):
            child = multiprocessing.get_context(method).Process(target=target)
            child.start()
            child.join()
        subprocess.run([sys.executable, __file__, "child"], check=True)
"""


def test_forked_spawned_executed_and_killed_children(tmp_path):
    found = check(tmp_path, CHILDREN, fresh=True)["findings"]
    assert [(where(finding)[0], finding["count"], finding["processes"]) for finding in found] == [
        ('download().sum(), "repeated"', 4, 4),
        ('download().sum(), "killed"', 1, 1),
    ]


RANKS = """
    import os, torch, torch.distributed as dist

    rank = int(os.environ["LOCAL_RANK"])
    forgotten = torch.zeros(1, device="cuda")
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda(), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.randn(2, 4, device="cuda")).sum().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        total = torch.ones(1, device="cuda")
        work = dist.all_reduce(total, async_op=True)
    work.wait()
    assert total.item() == 2
    dist.all_gather_object([None, None], {"rank": rank})
    dist.barrier()
    dist.destroy_process_group()
"""


def test_under_torchrun_only_the_allocation_before_set_device_is_reported(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launcher = [*torchrun.split(), "--local-addr", "127.0.0.1"]
    (finding,) = check(tmp_path, RANKS, launcher=launcher, env=LOOPBACK)["findings"]
    assert (finding["rule"], where(finding)) == ("wrong-card", ['forgotten = torch.zeros(1, device="cuda")'])
    assert "cuda:1 allocated on cuda:0" in finding["message"] and "LOCAL_RANK=1" in finding["message"]


RAY = """
    from casebook.local_ray import local_ray
    import devsafe, torch
    from safetensors.torch import load_file, save_file

    class Worker:
        def run(self, file):
            torch.cuda.set_device(devsafe.resolve_device())
            load_file(file, "cuda")
            return devsafe.load(file)["weight"].to("cpu", non_blocking=True)

    save_file({"weight": torch.ones(4)}, file := __file__ + ".safetensors")
    with local_ray(env={"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}, num_gpus=2, num_cpus=2) as ray:
        workers = [ray.remote(num_gpus=1, max_concurrency=threads)(Worker).remote() for threads in (1, 2)]
        ray.get([worker.run.remote(file) for worker in workers])
"""


@pytest.fixture(scope="module")
def ray_findings(tmp_path_factory):
    return {finding["rule"]: finding for finding in check(tmp_path_factory.mktemp("ray"), RAY)["findings"]}


def test_a_ray_worker_that_loads_onto_card_0(ray_findings):
    assert where(ray_findings["wrong-card"]) == ['load_file(file, "cuda")']
    assert "Ray assigned 1" in ray_findings["wrong-card"]["message"]


def test_plain_and_threaded_ray_workers_that_return_an_unfinished_copy(ray_findings):
    assert where(ray_findings["unwaited-read"])[1].endswith("non_blocking=True)")
    assert ray_findings["unwaited-read"]["processes"] == 2


def test_a_worker_that_gets_the_check_from_its_jobs_runtime_env(tmp_path, shared_ray):
    source = """
        from casebook.local_ray import join_ray

        def download():
            import torch
            torch.ones(2, device="cuda").to("cpu", non_blocking=True).sum()

        with join_ray() as ray:
            ray.get(ray.remote(num_gpus=1)(download).remote())
    """
    assert [finding["rule"] for finding in check(tmp_path, source, env=shared_ray)["findings"]] == [
        "unwaited-read"
    ]


POOL = """
    import multiprocessing, pytest, torch
    from devsafe.sanitizer import SanitizerError, current_check, join, sanitize

    def race():
        torch.ones(2, device="cuda").to("cpu", non_blocking=True).sum()

    def visit(check):
        with join(check):
            race()

    def stay(check):
        join(check)

    with multiprocessing.get_context("fork").Pool(1) as pool:
        with sanitize(raises=False) as report:
            pool.apply(race)
            pool.apply(visit, [check := current_check()])
            pool.apply(race)
            pool.apply(stay, [check])
            pool.apply(race)
        assert [(finding.rule, finding.count) for finding in report.findings] == [("unwaited-read", 2)]
        with pytest.raises(SanitizerError, match="has ended"):
            pool.apply(visit, [check])
    with pytest.raises(SanitizerError, match="No check is running"):
        current_check()
"""


def test_a_worker_that_was_running_is_checked_while_it_has_joined(tmp_path):
    run_script(tmp_path, POOL, sim="--devices 1")
