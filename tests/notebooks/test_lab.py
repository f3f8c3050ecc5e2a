"""The `%%devsafe` magic and the notebooks' experiments, in a real kernel."""

import re
import zipfile

import pytest

from tests.notebooks import kernels
from tests.receivers import eventually

pytestmark = pytest.mark.xdist_group("lab")

# Deaf to an interrupt, with one child in another session and one orphan.
STUBBORN = """
def linger():
    import os, signal, subprocess, time
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    apart = subprocess.Popen(["sleep", "600"], start_new_session=True)
    orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True)
    print("pids", os.getpid(), apart.pid, orphan.strip(), "end")
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(home):
    with kernels.kernel(home) as started:
        started.passes("%load_ext devsafe")
        started.passes("from casebook.experiments import progress, run, start")
        yield started


@pytest.fixture
def releases(kernel, home):
    """Two releases of a package called sample, as wheels that the kernel's pip finds."""
    for version, body in {"1.0": "return x - x", "2.0": "return x + x"}.items():
        with zipfile.ZipFile(home / f"sample-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("sample.py", f"# A sample.\ndef double(x):\n    {body}\n")
            info = f"sample-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: sample\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(home), "XDG_CACHE_HOME": str(home)}
    kernel.passes(f"import os; before = dict(os.environ); os.environ.update({variables})")
    yield
    kernel.passes("os.environ.clear(); os.environ.update(before)")


def assert_all_ended(outcome):
    assert outcome.error == "Stopped" and "\n" not in outcome.traceback
    pids = [int(pid) for pid in re.search(r"pids (.*) end", outcome.text)[1].split()]
    eventually(lambda: not any(map(kernels.is_running, pids)))


def test_a_cell_runs_on_its_machine_with_spawned_workers_and_local_modules(kernel, home):
    (home / "beside.py").write_text("LAST = 'cuda:2'")
    cell = """%%devsafe sim --devices 3
import concurrent.futures, multiprocessing
from beside import LAST

def total():
    import torch
    return str(torch.ones(2, device=LAST).sum())

if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        print(worker.submit(total).result())
"""
    assert "tensor(2., device='cuda:2')" in kernel.passes(cell)
    assert kernel.passes("import sys; 'torch' in sys.modules") == "False\n"


def test_a_finding_cites_the_cells_lines_and_does_not_fail_it(kernel):
    cell = """%%devsafe check --devices 1
import torch
copy = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
copy.sum()
"""
    text = kernel.passes(cell)
    number = int(kernel.passes("len(In) - 2"))
    assert f"read: cell_{number}.py:4\n      copy.sum()" in text and f" cell_{number}.py:3\n" in text


@pytest.mark.parametrize("tool", ["sim", "check --devices 1"])
def test_an_error_fails_the_cell_with_the_cells_own_traceback(kernel, tool):
    outcome = kernel.run(f"%%devsafe {tool}\nprint('before')\n1 / 0")
    assert outcome.error == "ProgramError" and "before\n" in outcome.text
    assert re.findall(r'File "(\w+)_\d+.py", line (\d)', outcome.text) == [("cell", "3")]
    assert outcome.text.count("File ") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [("", "sim|check"), ("sim --with torch", "PACKAGE==VERSION"), ("sim --platform dos", "wsl2")],
)
def test_bad_options_are_explained(kernel, line, message):
    outcome = kernel.run(f"%%devsafe {line}\nprint('it ran')")
    assert outcome.error and message in outcome.text and "it ran" not in outcome.text


def test_another_release_stands_in_and_its_lines_can_be_shown(kernel, releases):
    assert kernel.passes("%%devsafe sim --with sample==2.0\nimport sample\nsample.double(21)").endswith(
        "42\n"
    )
    assert "could not install sample==3.0" in kernel.run("%%devsafe sim --with sample==3.0\npass").text
    kernel.passes("from casebook import upstream")
    assert "3 >     return x - x" in kernel.passes(
        "upstream.lines('sample==1.0', 'sample.py', 'double', mark=['-'])"
    )
    patch = kernel.passes("upstream.patch('sample==1.0', 'sample==2.0', 'sample.py', 'double')")
    assert "3 -     return x - x\n    3 +     return x + x" in patch
    assert (
        kernel.run("upstream.lines('sample==2.0', 'sample.py', 'double', mark=['-'])").error == "LookupError"
    )


def test_output_is_live_and_stop_ends_every_process_of_a_magic(kernel):
    assert_all_ended(kernel.run(f"%%devsafe sim{STUBBORN}linger()", stop_at="end"))


def test_stop_also_ends_the_experiments_that_the_cell_was_not_waiting_for(kernel):
    cell = """
def idle():
    import time
    progress("step 1 of 2")
    time.sleep(600)

import pathlib, psutil
other = start(linger, machine="--devices 1")
while "sleep" not in [child.name() for child in psutil.Process().children(recursive=True)]:
    pass
run(idle)
"""
    outcome = kernel.run(STUBBORN + cell, stop_at="step 1 of 2")
    assert re.search(r"Running idle, \d+ s. step 1 of 2", outcome.text)
    assert_all_ended(outcome)


def test_a_spawned_worker_runs_the_latest_definition_and_findings_cite_it(kernel):
    kernel.passes("""
def in_a_worker():
    import concurrent.futures, multiprocessing
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(read).result()
""")
    definition = """import dataclasses

@dataclasses.dataclass
class Total:
    value: float

def read():
    import torch
    copy = torch.ones(4, device="cuda").to("cpu", non_blocking={})
    return Total(copy.sum().item())
"""
    experiment = """
from casebook import printing
total, report = run(in_a_worker, machine="--devices 1", sanitized=True)
printing.report(report)
total == Total(4)
"""
    kernel.passes(definition.format(True))
    text = kernel.passes(experiment)
    assert re.search(r"read: cell_\d+.py:10\n +return Total", text) and text.endswith("False\n")
    kernel.passes(definition.format(False))
    assert re.search(r"no findings.*\nTrue\n$", kernel.passes(experiment))


def test_a_ray_actor_runs_a_cells_class(kernel, shared_ray):
    cell = f"""
class Reader:
    def read(self):
        import torch
        return torch.ones(4, device="cuda").to("cpu", non_blocking=True).sum().item()

def in_an_actor():
    from casebook.local_ray import join_ray
    with join_ray() as ray:
        return ray.get(ray.remote(num_gpus=1)(Reader).remote().read.remote())

print(run(in_an_actor, machine="--devices 2", sanitized=True, env={shared_ray})[1])
"""
    text = kernel.passes(cell)
    assert re.search(r"cell_\d+.py:4\n +return torch.ones", text), text


@pytest.mark.parametrize(
    "surprise", ["verdict(False, 'no zeros.', expected=True)", "expect(False, 'it is zero')"]
)
def test_a_surprise_fails_only_a_strict_run(kernel, surprise):
    kernel.passes("import os; from casebook.verdicts import expect, verdict")
    assert re.match("bug absent: no zeros|In this run it is not so", kernel.passes(surprise))
    try:
        kernel.passes("os.environ['DEVSAFE_STRICT'] = '1'")
        assert kernel.run(surprise).error == "AssertionError"
        assert kernel.passes("verdict(True, 'zeros.', expected=None)") == "bug reproduced: zeros.\n"
    finally:
        kernel.passes("del os.environ['DEVSAFE_STRICT']")
