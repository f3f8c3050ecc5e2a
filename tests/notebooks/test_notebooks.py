"""What a reader does to the first cells of a notebook, in a real kernel. `make run-all` runs them unedited."""

import shutil

from devsafe._tools.lab._releases import cache
from tests.notebooks import kernels
from tests.notebooks.cells import assert_verdict_follows, faulty, opening, read
from tests.processes import ROOT

ANNOUNCE = """
import sys, time
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch._tensor" and print("importing"))
"""


def test_the_verdict_follows_the_cell_and_the_parameters(kernel):
    """test_edits.py has the other notebooks, whose packages are slow to import."""
    refused = kernel.run(opening("01", "platform = 'windows'"))
    assert refused.traceback.startswith("platform is 'windows'") and "\n" not in refused.traceback
    assert_verdict_follows(kernel, "01", {"return weights ": "return weights.cpu() "}, "platform = 'linux'")


def test_the_first_notebooks_race_is_found_until_it_is_fixed(kernel):
    kernel.passes("%load_ext devsafe")
    lucky = kernel.passes(faulty("00", {"--devices 2": "--devices 2 --late 0"}))
    assert "tensor(2.)" in lucky and "unwaited-read" in lucky
    fixed = kernel.passes(faulty("00", {"synchronize()": "synchronize(1)"}))
    assert "tensor(2.)" in fixed and "no findings" in fixed


def test_a_release_that_cannot_be_installed_stops_the_notebook(kernel, tmp_path):
    # An empty cache of releases, beside the compiled simulator.
    (tmp_path / "devsafe").mkdir()
    for entry in cache().parent.glob("sim-*"):
        (tmp_path / "devsafe" / entry.name).symlink_to(entry)
    with kernel.variables(XDG_CACHE_HOME=str(tmp_path), PIP_NO_INDEX="1"):
        for number, package in {"02": "sglang", "04": "verl"}.items():
            outcome = kernel.run(f"{opening(number)}\n{faulty(number)}")
            assert outcome.error == "ReleaseError" and f"{package}==" in outcome.traceback
            assert "bug reproduced" not in outcome.text and "bug absent" not in outcome.text
    assert not list((tmp_path / "devsafe/releases").iterdir())


def test_hardware_uses_the_machine_that_the_notebook_is_on_and_the_readers_mask(tmp_path):
    with kernels.kernel(tmp_path, sim="--devices 3 --platform wsl2", CUDA_VISIBLE_DEVICES="2") as kernel:
        kernel.passes(opening("01", "hardware, platform = True, 'linux'"))
        shown = kernel.passes(faulty("01"))
        assert "bug reproduced: the worker got [0.0, 0.0, 0.0]" in shown and "around this notebook" in shown

        kernel.passes("%load_ext devsafe")
        counted = kernel.passes("%%devsafe check\nimport torch\nprint(torch.cuda.device_count(), 'visible')")
        assert "1 visible" in counted

        # The mask leaves one GPU, so it stands in for the second.
        chosen = kernel.passes("machines.use_here('cuda:1', hardware=True)[1]")
        assert chosen == "'cuda:0'\n"


def test_a_first_visit_to_a_copy_under_a_mask_with_stops_and_cells_run_twice(tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    first, _figure, install, *calls = (cell.source for cell in read("00"))
    variables = {"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": "", "DEVSAFE_STRICT": "1"}
    with kernels.kernel(tmp_path / "notebooks", fresh=True, **variables) as kernel:
        refused = kernel.run(first).traceback
        assert "`data`" in refused and str(tmp_path) in refused and "\n" not in refused
        shutil.copytree(ROOT / "data", tmp_path / "data")
        kernel.passes(first)
        assert (
            kernel.passes("from casebook import folders; (folders.examples() / 'verl_grpo.py').exists()")
            == "True\n"
        )

        # Stop comes in the middle of `import torch`, and then while the first run() waits for its own torch.
        kernel.stops_quietly(f"{ANNOUNCE}\n{install}\ntime.sleep(60)", "importing")
        kernel.passes(install)
        kernel.stops_quietly("print('starting'); run(time.sleep, 60)", "starting")
        for cell in calls:
            if cell.startswith("%"):
                break
            assert kernel.passes(cell).splitlines()[-1] == kernel.passes(cell).splitlines()[-1]
