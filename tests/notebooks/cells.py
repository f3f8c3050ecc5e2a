"""The source of the notebooks' cells, as a reader would edit it."""

import nbformat

from tests.processes import ROOT

NUMBERS = sorted(path.name[:2] for path in ROOT.glob("notebooks/*.ipynb"))


def read(number):
    """A notebook's code cells."""
    (path,) = ROOT.glob(f"notebooks/{number}_*.ipynb")
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def has_tag(cell, tag):
    return tag in cell.metadata.get("tags", [])


def faulty(number, edits=()):
    (source,) = (cell.source for cell in read(number) if has_tag(cell, "faulty"))
    for old, new in dict(edits).items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def opening(number, parameters=""):
    """The code that comes before the faulty cell, with `parameters` set where papermill would set them."""
    sources = []
    for cell in read(number):
        if has_tag(cell, "faulty"):
            break
        if (
            "job.train(" in cell.source
        ):  # Notebook 08's whole trainings, on which its faulty cell does not depend.
            break
        sources.append(cell.source)
        if has_tag(cell, "parameters"):
            sources.append(parameters)
    return "\n".join(sources)


def assert_verdict_follows(kernel, number, fix, harmless):
    """The bug goes with an edit, which is a surprise, or with a parameter, which is none."""
    kernel.passes(opening(number))
    fixed = kernel.passes(faulty(number, fix))
    assert "bug absent" in fixed and "the other verdict" in fixed, fixed

    kernel.passes(opening(number, harmless))
    unaffected = kernel.passes(faulty(number))
    assert "bug absent" in unaffected and "the other verdict" not in unaffected, unaffected
