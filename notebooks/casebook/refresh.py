"""Copies executed notebooks and their tables into the repository, and redraws the README's figure.

`make notebooks` runs it after run-all.
"""

import shutil
import sys

import nbformat

from casebook import five_bugs
from casebook.folders import NOTEBOOKS, OUTPUT, RESULTS


def _tidy(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Drop the emptied status lines, and join text that arrived in pieces. Both depend on timing."""
    kept: list[nbformat.NotebookNode] = []
    for output in outputs:
        if output.output_type == "display_data" and not output.data:
            continue
        if output.output_type == "stream" and kept and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        else:
            kept.append(output)
    return kept


def refresh(name: str) -> None:
    notebook = nbformat.read(OUTPUT / f"{name}.ipynb", as_version=4)
    if notebook.metadata.papermill.get("exception") or notebook.metadata.papermill.get("parameters"):
        raise SystemExit(f"{name} failed, or ran with other parameters. Run `make notebooks` again.")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook.metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = _tidy(cell.outputs)
    nbformat.write(notebook, NOTEBOOKS / f"{name}.ipynb")
    tables = NOTEBOOKS.parent / "data" / "results"
    tables.mkdir(exist_ok=True)
    if any("results.record(" in cell.source for cell in notebook.cells):
        shutil.copy(RESULTS / f"{name}.json", tables)


if __name__ == "__main__":
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        if path.name.startswith(tuple(sys.argv[1:] or [""])):
            refresh(path.stem)
    five_bugs.draw().savefig(NOTEBOOKS.parent / "docs" / "five_bugs.png")
