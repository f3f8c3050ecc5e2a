"""What a reader does to the first cells of a notebook, in a real kernel. `make run-all` runs them unedited."""

import nbformat
import pytest

from tests.processes import ROOT
from tests.product import kernels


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
            {"send(tensor)": "send(devsafe.share(tensor))", "recv()": "recv().open()"},
            "receiver_mask = '3,2,1,0'",
            "receiver_mask = '4'",
            "cards 0 to 3",
        ),
        (
            "03",
            {'inputs"]': 'inputs", *PER_TOKEN]'},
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
    ],
    ids=["01", "02", "03", "04"],
)
def test_the_verdict_follows_the_cell_and_the_parameters(number, fix, harmless, mistaken, advice, tmp_path):
    with kernels.kernel(tmp_path) as kernel:
        assert advice in kernel.run(opening(number, mistaken)).traceback
        kernel.passes(opening(number))
        assert "bug reproduced" in kernel.passes(faulty(number))
        mended = kernel.passes(faulty(number, fix))
        assert "bug absent" in mended and "the other verdict" in mended

        kernel.passes(opening(number, harmless))
        unaffected = kernel.passes(faulty(number))
        assert "bug absent" in unaffected and "the other verdict" not in unaffected


def test_hardware_uses_the_machine_that_the_notebook_is_on(tmp_path):
    with kernels.kernel(tmp_path, sim="--devices 1 --platform wsl2") as kernel:
        kernel.passes(opening("01", "hardware, platform = True, 'linux'"))
        shown = kernel.passes(faulty("01"))
        assert "bug reproduced: the worker got [0.0, 0.0, 0.0]" in shown and "around this notebook" in shown

        kernel.passes(opening("03", "hardware = True"))
        shown = kernel.passes(faulty("03"))
        assert "cuda:0 and cpu" in shown and "around this notebook" in shown

        # The parameter says npu, on which this release fails. The machine is CUDA, on which it does not.
        kernel.passes(opening("04", "hardware = True"))
        shown = kernel.passes(faulty("04"))
        assert "bug absent: 0 of 4" in shown and "around this notebook" in shown


def test_the_first_notebooks_race_is_found_until_it_is_mended(tmp_path):
    with kernels.kernel(tmp_path) as kernel:
        kernel.passes("%load_ext devsafe")
        lucky = kernel.passes(faulty("00", {"--devices 2": "--devices 2 --late 0"}))
        assert "tensor(2.)" in lucky and "unwaited-read" in lucky
        mended = kernel.passes(faulty("00", {"synchronize()": "synchronize(1)"}))
        assert "tensor(2.)" in mended and "no findings" in mended
