"""The `%%devsafe` magic and the notebooks' experiments, in a real kernel."""

import re
import shutil
import zipfile

import pytest

from tests.notebooks import kernels
from tests.receivers import eventually

pytestmark = pytest.mark.xdist_group("lab")

RACE = """import torch
copy = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
copy.sum()"""

# It has begun its output and has a child, as g++ does.
ENDLESS_COMPILER = r"""#!/bin/sh
while [ "$1" != -o ]; do shift; done
touch "$2"
sh -c "echo $$ \$\$ > new; mv new pids; exec sleep 600"
"""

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


@pytest.fixture(scope="module", autouse=True)
def imports(kernel):
    kernel.passes("%load_ext devsafe")
    kernel.passes("from casebook.experiments import progress, run, start")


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
    with kernel.variables(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(home), XDG_CACHE_HOME=str(home)):
        yield


def assert_all_ended(text):
    pids = [int(pid) for pid in re.search(r"pids (.*) end", text)[1].split()]
    assert eventually(lambda: not any(map(kernels.is_running, pids)))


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


@pytest.mark.parametrize(("above", "below"), [("", ""), ("\n  \n# A comment.\n", "\n\n# Another.\n")])
def test_a_finding_cites_the_lines_that_the_reader_sees_and_does_not_fail_the_cell(kernel, above, below):
    cell = f"{above}%%devsafe check --devices 1\n{below}{RACE}"
    text = kernel.passes(cell)
    number, last = int(kernel.passes("len(In) - 2")), len(cell.splitlines())
    assert f"read: cell_{number}.py:{last}\n      copy.sum()" in text
    assert f" cell_{number}.py:{last - 1}\n" in text


@pytest.mark.parametrize("cell", ["\n\n%%devsafe sim\n1 / 0", "\n\n\nrun(lambda: 1 / 0)"])
def test_a_traceback_counts_the_blank_lines_at_the_top(kernel, cell):
    outcome = kernel.run(cell)
    assert re.findall(r'cell_\d+.py", line (\d)', outcome.text + outcome.traceback) == ["4"]


@pytest.mark.parametrize(
    ("line", "count"),
    [("sim --devices 3", 3), ("check", 2), ("sim --backend npu", 2)],
)
def test_the_readers_masks_do_not_hide_simulated_gpus(kernel, line, count):
    cell = f"%%devsafe {line}\nimport torch\nprint(torch.accelerator.device_count(), 'visible')"
    assert f"{count} visible" in kernel.passes(cell)


def test_a_mask_that_an_experiment_sets_itself_applies(kernel):
    count = "import os, torch; os.environ['CUDA_VISIBLE_DEVICES'] = '1'\n"
    count += "print(torch.cuda.device_count(), 'visible')"
    assert "1 visible" in kernel.passes(f"%%devsafe sim\n{count}")
    kernel.passes("def count():\n    import torch\n    return torch.cuda.device_count()")
    counts = "run(count, machine='--devices 3'), run(count, machine='--devices 3', env={'CUDA_VISIBLE_DEVICES': '2,1'})"
    assert kernel.passes(counts).endswith("(3, 2)\n")


@pytest.mark.parametrize(
    ("cell", "has_checks_options"),
    [
        ("%%devsafe?", True),
        ("%%devsafe --help", True),
        ("%devsafe -h", True),
        ("%%devsafe check -h", True),
        ("%%devsafe sim --help\nprint('it ran')", False),
    ],
)
def test_help_lists_the_options_with_an_example(kernel, cell, has_checks_options):
    text = kernel.passes(cell)
    assert all(part in text for part in ["--devices N", "--late", "--with PACKAGE==VERSION", "import torch"])
    assert ("--ignore" in text) == has_checks_options and "it ran" not in text and "COMMAND" not in text


@pytest.mark.parametrize("tool", ["sim", "check --devices 1"])
def test_an_error_fails_the_cell_with_the_cells_own_traceback(kernel, tool):
    outcome = kernel.run(f"%%devsafe {tool}\nprint('before')\n1 / 0")
    assert outcome.error == "ProgramError" and "before\n" in outcome.text
    assert re.findall(r'File "(\w+)_\d+.py", line (\d)', outcome.text) == [("cell", "3")]
    assert outcome.text.count("File ") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "sim|check"),
        ("sim --with torch", "PACKAGE==VERSION"),
        ("sim --platform dos", "wsl2"),
        ("check --gpus 2", "--help"),
    ],
)
def test_bad_options_are_explained(kernel, line, message):
    outcome = kernel.run(f"%%devsafe {line}\nprint('it ran')")
    assert outcome.error == "UsageError" and message in outcome.text and outcome.text.count("\n") == 1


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
    assert_all_ended(kernel.stops_quietly(f"%%devsafe sim{STUBBORN}linger()", stop_at="end"))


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
    text = kernel.stops_quietly(STUBBORN + cell, stop_at="step 1 of 2")
    assert re.search(r"Running idle, \d+ s. step 1 of 2", text)
    assert_all_ended(text)


def test_a_stopped_magic_shows_what_the_sanitizer_has_found_and_no_traceback(kernel):
    cell = f"%%devsafe check --devices 1\n{RACE}\nimport time\nprint('asleep')\ntime.sleep(600)"
    assert "unwaited-read" in kernel.stops_quietly(cell, stop_at="asleep")


def test_stop_lets_an_import_finish_and_then_fails_the_cell(kernel, home):
    (home / "slow.py").write_text(
        "import time\nprint('importing', flush=True)\ntime.sleep(2)\nprint('imported')"
    )
    assert "imported" in kernel.stops_quietly("import slow", stop_at="importing")
    assert kernel.passes("import slow, time; time.sleep(0.2)") == ""


def test_stop_during_an_install_leaves_nothing_and_the_cell_runs_again(kernel, releases, home):
    cell = "%%devsafe sim --with sample==1.0\nimport sample\nsample.double(1)"
    shutil.rmtree(home / "devsafe/releases", ignore_errors=True)
    kernel.stops_quietly(cell, stop_at="Downloading")
    assert not list((home / "devsafe/releases").iterdir())
    assert "pip install" not in kernel.descendants()
    assert kernel.passes(cell).endswith("0\n")


def test_stop_during_the_simulators_compilation_leaves_nothing(tmp_path):
    compiler, pids = tmp_path / "c++", tmp_path / "pids"
    compiler.write_text(ENDLESS_COMPILER)
    compiler.chmod(0o700)
    cells = [
        "%%devsafe sim\nimport torch",
        "run(__import__, 'torch', machine='')",
        "import devsafe.sim; devsafe.sim.install()",
    ]
    with kernels.kernel(tmp_path, CXX=str(compiler), XDG_CACHE_HOME=str(tmp_path)) as kernel:
        kernel.passes("%load_ext devsafe\nfrom casebook.experiments import run")
        for cell in cells:
            kernel.stops_quietly(cell, stop_at=pids)
            assert_all_ended(f"pids {pids.read_text().strip()} end")
            assert [path.suffix for path in (tmp_path / "devsafe").iterdir()] == [".lock"]
            pids.unlink()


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


def test_ray_starts_again_after_a_stop_and_its_actors_run_a_cells_class(kernel):
    cell = """
class Reader:
    def read(self):
        import torch
        return torch.ones(4, device="cuda").to("cpu", non_blocking=True).sum().item()

def in_an_actor():
    with join_ray() as ray:
        return ray.get(ray.remote(num_cpus=0, num_gpus=1)(Reader).remote().read.remote())

with ray_jobs.cluster(gpus=1, npus=0).running() as variables:
    print(run(in_an_actor, machine="--devices 1", sanitized=True, env=variables)[1])
"""
    kernel.passes("from casebook import ray_jobs; from casebook.local_ray import join_ray")
    kernel.stops_quietly(cell, stop_at="Starting Ray")
    assert not re.search("local_ray|raylet|gcs_server", kernel.descendants())
    text = kernel.passes(cell)
    assert re.search(r"cell_\d+.py:5\n +return torch.ones", text), text
    kernel.passes("ray_jobs.cluster(gpus=1, npus=0).stop()")
    assert not re.search("local_ray|raylet|gcs_server", kernel.descendants())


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
