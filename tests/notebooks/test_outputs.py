"""The notebooks as they are committed, which is how most people read them."""

import pytest

from tests.notebooks.cells import NUMBERS, read
from tests.processes import ROOT


@pytest.mark.parametrize("number", NUMBERS)
def test_every_cell_has_run_and_every_table_has_a_caption(number):
    cells = read(number)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for cell in cells:
        for output in cell.outputs:
            assert output.output_type != "error"
            page = output.get("data", {}).get("text/html", "")
            assert page.count("<table") == page.count("<caption"), cell.source
    (path,) = ROOT.glob(f"notebooks/{number}_*.ipynb")
    assert path.stat().st_size < 500_000
