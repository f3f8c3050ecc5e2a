"""A program from the fork server behaves as one that the system started, which is the oracle here."""

import json
import os
import signal
import subprocess
import time

import psutil
import pytest

import fork_server
from casebook import experiments
from tests.processes import run, run_ranks, run_script, start
from tests.receivers import eventually

SERVED = "'fork_server.server' in __import__('sys').modules"
pytestmark = pytest.mark.skipif(not fork_server.is_available(), reason="nothing is served beside a real GPU")

SELF_PORTRAIT = f"""
import atexit, json, os, signal, sys, tempfile, threading, time

class Finalized:
    def __del__(self, write=os.write):
        write(2, b"finalized")

kept = Finalized()
atexit.register(print, "at exit", file=sys.stderr)
threading.Thread(target=lambda: time.sleep(0.05) or print("thread", file=sys.stderr)).start()
print(json.dumps(dict(
    served={SERVED},
    argv=[sys.argv, sys.orig_argv],
    main=[__name__, globals().get("__file__"), __spec__ and __spec__.name, sys.modules["__main__"].kept is kept],
    path=sys.path,
    env=dict(os.environ),
    folders=[os.getcwd(), tempfile.gettempdir()],
    family=[os.getppid(), os.getsid(0) == os.getpgrp() == os.getpid()],
    signals=[str(signal.getsignal(number)) for number in range(1, 32)],
    streams=[[s.encoding, s.errors, s.line_buffering, s.write_through] for s in (sys.stdout, sys.stderr)],
    imported=[name for name in sys.modules if name.partition(".")[0] in ("torch", "devsafe", "casebook")],
)))
sys.exit(5)
"""

# A shell's background job, as CI may be, hands SIGINT on as ignored.
INTERRUPTED = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.raise_signal(signal.SIGINT)
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "program",
    [
        ["inner/portrait.py"],
        ["-u", "-m", "inner.portrait"],
        ["-c", SELF_PORTRAIT],
        ["-P", "-c", SELF_PORTRAIT],
    ],
    ids=["file", "module", "code", "safe path"],
)
def test_a_fork_starts_and_ends_as_a_new_process_does(tmp_path, program):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/portrait.py").write_text(SELF_PORTRAIT)
    options = {"env": {"TMPDIR": str(tmp_path), "EXTRA": "a=b"}, "cwd": tmp_path, "status": 5}
    fork, real = (run(*program, "-x", "y z", fresh=fresh, **options) for fresh in (False, True))
    assert json.loads(fork.stdout)["served"] and not json.loads(real.stdout)["served"]
    assert json.loads(fork.stdout) == json.loads(real.stdout) | {"served": True}
    assert fork.stderr == real.stderr == "thread\nat exit\nfinalized"


@pytest.mark.parametrize(
    ("program", "status", "said"),
    [
        ("raise KeyError('lost')", 1, "KeyError: 'lost'"),
        ("import os; os.kill(os.getpid(), 9)", -9, ""),
        (INTERRUPTED, -signal.SIGINT, "KeyboardInterrupt"),
    ],
    ids=["exception", "killed", "interrupted"],
)
def test_a_failure_gives_pythons_own_status(program, status, said):
    assert said in run("-c", program, status=status).stderr


def test_each_fork_has_its_own_random_numbers():
    program = "import multiprocessing, random, numpy, torch\n"
    program += "print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item())\n"
    program += "print(multiprocessing.current_process().authkey.hex())"
    assert len({*run("-c", program).stdout.split(), *run("-c", program).stdout.split()}) == 8


def test_children_are_served_and_join_the_simulator_at_their_own_import(tmp_path):
    source = f"""
        import multiprocessing, os

        def report(pipe):
            os.environ["CUDA_VISIBLE_DEVICES"] = "2"
            import torch, devsafe.sim
            pipe.send([{SERVED}, __name__, os.getpid(), devsafe.sim.card_of(torch.ones(1, device="cuda"))])
            pipe.recv()

        if __name__ == "__main__":
            ours, theirs = multiprocessing.Pipe()
            child = multiprocessing.get_context("spawn").Process(target=report, args=(theirs,))
            child.start()
            theirs.close()
            assert ours.recv() == [True, "__mp_main__", child.pid, 2]
            child.kill()
            child.join()
            print(child.exitcode)
    """
    assert run_script(tmp_path, source, sim="--devices 3").stdout == "-9\n"


def test_a_release_that_replaces_a_preloaded_package_gets_a_real_launch(tmp_path):
    (tmp_path / "numpy.py").write_text("__version__ = 'older'")
    done = run("-c", f"import numpy; print(numpy.__version__, {SERVED})", env={"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "older False\n"


def test_a_child_with_a_variable_that_is_read_at_start_gets_a_real_launch():
    program = "import os, subprocess, sys; os.environ['PYTHONOPTIMIZE'] = '1'\n"
    program += "subprocess.run([sys.executable, '-c', 'print(__debug__)'])"
    assert run("-c", program).stdout == "False\n"


def test_a_fork_obeys_its_own_warning_options():
    program = f"import sys, warnings; print({SERVED}, sys.warnoptions)\n"
    program += "warnings.warn('hidden'); warnings.warn('fatal', FutureWarning)"
    for fresh in False, True:
        done = run(
            "-Werror::FutureWarning", "-c", program, env={"PYTHONWARNINGS": "ignore"}, status=1, fresh=fresh
        )
        assert done.stdout == f"{not fresh} ['ignore', 'error::FutureWarning']\n"
        assert "UserWarning" not in done.stderr and done.stderr.endswith("FutureWarning: fatal\n")


def test_a_timeout_ends_the_program_and_its_children(tmp_path):
    source = """
        import os, subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        with open("pids", "w") as file:
            print(os.getpid(), child.pid, file=file)
        child.wait()
    """
    run("-c", "pass")  # The server may have to start.
    began = time.monotonic()
    run("-c", "pass")
    with pytest.raises(subprocess.TimeoutExpired):
        # The time of one launch tells how busy the machine is.
        run_script(tmp_path, source, cwd=tmp_path, timeout=1 + 10 * (time.monotonic() - began))
    pids = [int(word) for word in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 2 and eventually(lambda: all(map(is_gone, pids)))


def test_a_server_ends_with_its_owner_though_a_fork_of_the_owner_lives():
    program = "import os\nif os.fork(): print(flush=True)\ninput()"
    with start(
        "-c", program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as owner:
        owner.stdout.readline()
        children = psutil.Process(owner.pid).children()
        (server,) = [child.pid for child in children if os.getpgid(child.pid) == child.pid]
        owner.kill()
        assert len(children) == 2 and eventually(lambda: is_gone(server))


def test_a_program_whose_server_was_killed_can_still_launch():
    program = "import subprocess, sys, psutil\n"
    program += "(server,) = psutil.Process().children(); server.kill(); server.wait()\n"
    program += f'subprocess.run([sys.executable, "-c", "print({SERVED})"])'
    assert run("-c", program).stdout == "False\n"


def test_ranks_shard_a_model_between_their_cards(tmp_path):
    source = f"""
        import os, torch, torch.distributed as dist, devsafe.sim
        from torch.distributed.fsdp import fully_shard

        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        model = fully_shard(torch.nn.Linear(3, 4).cuda())
        model(torch.full((1, 3), float(rank), device="cuda")).sum().backward()
        shard = model.weight.grad.to_local()
        assert shard.tolist() == [[0.5] * 3] * 2
        os.write(1, f"{{dist.get_rank()}}:{{devsafe.sim.card_of(shard)}}:{{{SERVED}}} ".encode())
        dist.destroy_process_group()
    """
    assert sorted(run_ranks(tmp_path, source, 2, sim="").stdout.split()) == ["0:0:True", "1:1:True"]


def test_a_rank_that_fails_ends_the_others(tmp_path):
    source = "import os, time; assert os.environ['RANK'] != '2', os.environ['WORLD_SIZE']; time.sleep(100)"
    assert "AssertionError: 3" in run_ranks(tmp_path, source, 3, status=1, timeout=90).stderr


def test_a_notebooks_experiment_is_served_on_its_machine():
    question = f"{SERVED}, __import__('torch').cuda.device_count()"
    assert experiments.start(eval, question, machine="--devices 3").result() == (True, 3)
    with pytest.raises(RuntimeError, match=r"(?s)ended with status 1.*ZeroDivisionError"):
        experiments.run(eval, "1 / 0")
