"""Copies executed notebooks and their tables into the repository. `make notebooks` runs it after run-all."""

import base64
import shutil
import sys

import nbformat

from casebook.folders import NOTEBOOKS, OUTPUT, RESULTS


def refresh(name: str) -> None:
    notebook = nbformat.read(OUTPUT / f"{name}.ipynb", as_version=4)
    if notebook.metadata.papermill.get("exception") or notebook.metadata.papermill.get("parameters"):
        raise SystemExit(f"{name} failed, or ran with other parameters. Run `make notebooks` again.")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook.metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
    nbformat.write(notebook, NOTEBOOKS / f"{name}.ipynb")
    tables = NOTEBOOKS.parent / "data" / "results"
    tables.mkdir(exist_ok=True)
    shutil.copy(RESULTS / f"{name}.json", tables)
    if name == "06_rl_run":  # its first figure is the README's
        outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
        picture = next(data["image/png"] for data in outputs if "image/png" in data)
        (NOTEBOOKS.parent / "docs" / "five_bugs.png").write_bytes(base64.b64decode(picture))


if __name__ == "__main__":
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        if path.name.startswith(tuple(sys.argv[1:] or [""])):
            refresh(path.stem)
