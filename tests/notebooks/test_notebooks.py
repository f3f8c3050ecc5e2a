"""What a reader does to the first cells of a notebook, in a real kernel. `make run-all` runs them unedited."""

import nbformat
import pytest

from devsafe._tools.lab._releases import cache
from tests.notebooks import kernels
from tests.processes import ROOT


def read(number):
    (path,) = ROOT.glob(f"notebooks/{number}_*.ipynb")
    return nbformat.read(path, as_version=4).cells


def has_tag(cell, tag):
    return tag in cell.metadata.get("tags", [])


def faulty(number, edits=()):
    (source,) = (cell.source for cell in read(number) if has_tag(cell, "faulty"))
    for old, new in dict(edits).items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def opening(number, parameters=""):
    """The code that comes before the faulty cell, with `parameters` set."""
    sources = []
    for cell in read(number):
        if has_tag(cell, "faulty"):
            break
        if cell.cell_type == "code":
            sources.append(cell.source)
        if has_tag(cell, "parameters"):
            sources.append(parameters)
    return "\n".join(sources)


@pytest.mark.parametrize(
    ("number", "fix", "harmless", "mistaken", "advice"),
    [
        (
            "01",
            {"return weights ": "return weights.cpu() "},
            "platform = 'linux'",
            "platform = 'windows'",
            "Choose one of linux, wsl2",
        ),
        (
            "02",
            {"serialize(tensor)": "serialize(devsafe.share(tensor))", "recv())": "recv()).open()"},
            "receiver_mask = '3,2,1,0'",
            "receiver_mask = '4'",
            "GPUs 0 to 3",
        ),
        (
            "03",
            {"return batch ": 'return devsafe.move(batch, device, skip="rollout_routed_experts") '},
            "path = 'native'",
            "path = 'host'",
            '"client" or "native"',
        ),
        (
            "04",
            {'reply.to("cpu")': 'devsafe.move(reply, "cpu")'},
            "backend = 'cuda'",
            "backend = 'tpu'",
            '"npu" or "cuda"',
        ),
        (
            "05",
            {"reader.load_some_hf_weight([name])": "devsafe.load(folder, keys=[name])"},
            "noset = False",
            "layers = 0",
            "1 or more",
        ),
    ],
    ids=["01", "02", "03", "04", "05"],
)
def test_the_verdict_follows_the_cell_and_the_parameters(number, fix, harmless, mistaken, advice, tmp_path):
    with kernels.kernel(tmp_path) as kernel:
        assert advice in kernel.run(opening(number, mistaken)).traceback
        kernel.passes(opening(number))
        mended = kernel.passes(faulty(number, fix))
        assert "bug absent" in mended and "the other verdict" in mended

        kernel.passes(opening(number, harmless))
        unaffected = kernel.passes(faulty(number))
        assert "bug absent" in unaffected and "the other verdict" not in unaffected


def test_a_release_that_cannot_be_installed_stops_the_notebook(tmp_path):
    # An empty cache of releases, beside the compiled simulator.
    (tmp_path / "devsafe").mkdir()
    for entry in cache().parent.iterdir():
        if entry != cache():
            (tmp_path / "devsafe" / entry.name).symlink_to(entry)
    with kernels.kernel(tmp_path) as kernel:
        kernel.passes(f"import os; os.environ.update(XDG_CACHE_HOME={str(tmp_path)!r}, PIP_NO_INDEX='1')")
        # 03 comes last, since it gives the kernel itself a machine.
        for number, package in {"02": "sglang", "04": "verl", "05": "mbridge", "03": "miles-rl"}.items():
            outcome = kernel.run(f"{opening(number)}\n{faulty(number)}")
            assert outcome.error == "ReleaseError"
            assert f"pip could not install {package}==" in outcome.traceback
            assert "bug reproduced" not in outcome.text and "bug absent" not in outcome.text
    assert not list((tmp_path / "devsafe/releases").iterdir())


def test_hardware_uses_the_machine_that_the_notebook_is_on(tmp_path):
    with kernels.kernel(tmp_path, sim="--devices 1 --platform wsl2") as kernel:
        kernel.passes(opening("01", "hardware, platform = True, 'linux'"))
        shown = kernel.passes(faulty("01"))
        assert "bug reproduced: the worker got [0.0, 0.0, 0.0]" in shown and "around this notebook" in shown

        # The parameter says npu, on which this release fails. The machine is CUDA, on which it does not.
        kernel.passes(opening("04", "hardware = True"))
        shown = kernel.passes(faulty("04"))
        assert "bug absent: 0 of 4" in shown and "around this notebook" in shown

        kernel.passes(opening("03", "hardware = True"))
        shown = kernel.passes(faulty("03"))
        assert "loss.py:659" in shown and "cuda:0 and cpu" in shown and "around this notebook" in shown


def test_the_first_notebooks_race_is_found_until_it_is_mended(tmp_path):
    with kernels.kernel(tmp_path) as kernel:
        kernel.passes("%load_ext devsafe")
        lucky = kernel.passes(faulty("00", {"--devices 2": "--devices 2 --late 0"}))
        assert "tensor(2.)" in lucky and "unwaited-read" in lucky
        mended = kernel.passes(faulty("00", {"synchronize()": "synchronize(1)"}))
        assert "tensor(2.)" in mended and "no findings" in mended
