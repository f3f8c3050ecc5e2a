"""Shows a table under a caption that says what is in it."""

import html

import pandas as pd
from IPython.display import display


def show(table: pd.DataFrame, caption: str) -> None:
    """`caption` says what a row is, what the numbers are, with their units, and what they were run on."""
    flat = table.reset_index().rename_axis(columns=None)
    options = {"index": False, "na_rep": "", "float_format": "{:.4g}".format}
    label = f'<caption style="caption-side: top; text-align: left; color: inherit">{html.escape(caption)}</caption>'
    page = flat.to_html(border=0, **options).replace("<thead>", f"{label}<thead>", 1)
    display({"text/plain": f"{caption}\n{flat.to_string(**options)}", "text/html": page}, raw=True)
