"""Backends, platforms, set-up and refusals: what only the simulator can show."""

import os
import sys

import pytest

from tests.processes import environment, run, run_script


@pytest.mark.parametrize("backend", ["cuda", "npu", "mps"])
def test_training_matches_the_cpu_and_copies_are_late(tmp_path, backend):
    program = f"""
        import copy, pickle, torch, devsafe.sim

        def train(device):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
            model[2].weight = model[0].weight
            model, x = copy.deepcopy(model.to(device)), torch.randn(8, 4).to(device)
            optimizer = torch.optim.Adam(model.parameters(), foreach=False)
            for _ in range(20):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            return pickle.loads(pickle.dumps(model[2].weight.detach()))

        expected = train("cpu")  # autograd has run before the simulator comes
        devsafe.sim.install("{backend}")
        devsafe.sim.install("{backend}")
        weight = train("{backend}:0")
        assert type(weight) is torch.Tensor and weight.device == torch.device("{backend}:0")
        assert torch.cuda.is_available() == ("{backend}" == "cuda")
        before = devsafe.sim.stats()[0]
        host = weight.to("cpu", non_blocking=True)
        early = host.clone()
        torch.{backend}.synchronize()
        after = devsafe.sim.stats()[0]
        assert torch.equal(host, expected)
        assert "{backend}" == "mps" or not early.any()  # on mps the buffer is not pinned, and may hold anything
        assert (after.copies - before.copies, after.waits - before.waits) == (1, 1)
        torch.{backend}.empty_cache()
        assert after.peak_bytes == after.bytes > devsafe.sim.stats()[0].bytes > 0
    """
    assert run_script(tmp_path, program).stderr == ""


def test_cards_are_shared_between_processes_and_nothing_is_left(tmp_path):
    program = """
        import os, subprocess, sys, pytest, torch, devsafe.sim

        MiB = 2**20
        holder = "import torch; x = torch.empty(6 << 20, dtype=torch.uint8, device='cuda'); print(flush=True); input()"
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": "1"}
        child = subprocess.Popen([sys.executable, "-c", holder], env=env, stdin=-1, stdout=-1)
        child.stdout.readline()
        assert [card.bytes for card in devsafe.sim.stats()] == [0, 6 * MiB]
        x = torch.ones(8, dtype=torch.uint8, device="cuda:1")
        for grow in (lambda: x.repeat(5 * MiB // 8), lambda: x.resize_(5 * MiB)):
            with pytest.raises(torch.OutOfMemoryError, match="GPU 1 has a total capacity of 10.00 MiB"):
                grow()
        assert x.tolist() == [1] * 8
        child.kill()
        child.wait()
        assert x.repeat(MiB).numel() == 8 * MiB
        with pytest.raises(RuntimeError, match="already simulates"):
            devsafe.sim.install("npu")
        assert not [line for line in open("/proc/self/maps") if "/dev/shm" in line]
    """
    run_script(tmp_path, program, sim="--memory 10MiB")


SEND = """
    import multiprocessing, platform, torch, devsafe.sim

    def receive(pipe):
        try:
            tensor = pipe.recv()
            pipe.send((tensor.sum().item(), str(tensor.device), devsafe.sim.card_of(tensor)))
        except RuntimeError as error:
            pipe.send(str(error))

    if __name__ == "__main__":
        import os
        sent, neighbour, large = (torch.ones(n, device="cuda:0") for n in (4, 4, 2**19))
        os.environ["CUDA_VISIBLE_DEVICES"] = "1,0"
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=receive, args=(theirs,)).start()
        ours.send(sent)
        print(ours.recv(), [int(x[0]) for x in (sent, neighbour, large)], "microsoft" in platform.release())
"""


@pytest.mark.parametrize(
    ("machine", "outcome"),
    [
        ("", "(4.0, 'cuda:0', 0) [1, 1, 1] False"),
        (
            "--no-peer-access",
            "CUDA error: peer access is not supported between these two devices [1, 1, 1] False",
        ),
        ("--platform wsl2", "(0.0, 'cuda:0', 0) [0, 0, 1] True"),
        ("--platform container", "pidfd_getfd: Operation not permitted [1, 1, 1] False"),
    ],
)
def test_torchs_own_ipc(tmp_path, machine, outcome):
    assert run_script(tmp_path, SEND, sim=machine).stdout.strip() == outcome


def test_what_cannot_be_simulated_says_so(tmp_path):
    program = """
        import pytest, torch
        from torch.utils.cpp_extension import CUDAExtension

        x = torch.ones(16, 16, device="cuda")
        attempts = [
            lambda: torch.cuda.CUDAGraph().raw_cuda_graph(),
            lambda: torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return x; }")(x),
            lambda: torch.cudnn_grid_sampler(x[None, None], x.view(1, 8, 16, 2)),
            lambda: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
            lambda: CUDAExtension("kernel", ["kernel.cu"]),
            lambda: torch.cuda.ExternalStream(0xDEAD),
        ]
        for attempt in attempts:
            with pytest.raises(RuntimeError, match="cannot be simulated"):
                attempt()
    """
    run_script(tmp_path, program, sim="")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "sh", "-c", "exit 7"], 7, ""),
        (["--", "sh", "-c", "kill -TERM $$"], 143, ""),
        (["--", "no-such-program"], 127, "'no-such-program'"),
        (["--memory", "big", "--", "true"], 2, "such as"),
    ],
)
def test_the_commands_status(arguments, status, message):
    assert message in run("-m", "devsafe", "sim", *arguments, status=status, fresh=True).stderr


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['SEEN_BY'] = str(os.getpid())")
    program = (
        "import os, sys; assert os.environ['SEEN_BY'] == str(os.getpid()) and 'torch' not in sys.modules"
    )
    path = os.pathsep.join([str(tmp_path), environment()["PYTHONPATH"]])
    run("-m", "devsafe", "sim", "--", sys.executable, "-c", program, env={"PYTHONPATH": path}, fresh=True)
