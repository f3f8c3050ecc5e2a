"""Shows upstream's own lines, read from the installed releases.

A release is "torchrl==0.13.3", or a bare "torchrl" for the one in this environment. A name is that of a function
or class in the file, such as "TensorDictBase._sync_all".
"""

import ast
import difflib
import html
import importlib.metadata
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from IPython.display import display
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from devsafe import lab

_BACKGROUNDS = {" ": "#f8f8f8", ">": "#ffe2c8", "-": "#ffe2c8", "+": "#cdeee2"}


class _Line(NamedTuple):
    number: int
    text: str
    coloured: str  # as HTML


def lines(release: str, file: str, name: str, *, mark: Sequence[str], context: int = 3) -> None:
    """Show the lines of `name` that contain any text in `mark`, highlighted, amid `context` others."""
    source = _definition(release, file, name)
    for text in mark:
        if not any(text in line.text for line in source):
            raise LookupError(f"{name} in {_label(release)} has no line with {text!r}.")
    rows = [(">" if any(text in line.text for text in mark) else " ", line) for line in source]
    _show(f"{_label(release)}: {file}, {name}", rows, context)


def patch(old: str, new: str, file: str, name: str, *, about: Sequence[str] = (), context: int = 3) -> None:
    """Show how `name` changed between two releases. With `about`, only changes that contain one of its texts."""
    before, after = _definition(old, file, name), _definition(new, file, name)
    matcher = difflib.SequenceMatcher(None, _texts(before), _texts(after), autojunk=False)
    rows: list[tuple[str, _Line]] = []
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        removed, added = before[start:end], after[new_start:new_end]
        changed = "\n".join(_texts(removed + added))
        if kind != "equal" and (not about or any(text in changed for text in about)):
            rows += [("-", line) for line in removed] + [("+", line) for line in added]
        else:
            rows += [(" ", line) for line in added]
    if all(sign == " " for sign, _ in rows):
        raise LookupError(f"{name} has no such change from {_label(old)} to {_label(new)}.")
    _show(f"{_label(old)} to {_label(new)}: {file}, {name}", rows, context)


def diff(title: str, old: list[str], new: list[str]) -> None:
    """Show the changes between two lists of lines, in the same colours."""
    changes = list(difflib.unified_diff(old, new, n=1, lineterm=""))[3:]
    plain = ["  ..." if line.startswith("@@") else line for line in changes]
    _display(title, plain, [_row(line[0], html.escape(line)) for line in plain])


def _texts(source: list[_Line]) -> list[str]:
    return [line.text for line in source]


def _label(release: str) -> str:
    if "==" in release:
        return release.replace("==", " ")
    return f"{release} {importlib.metadata.version(release)}"


def _definition(release: str, file: str, name: str) -> list[_Line]:
    """The lines of `name`, without its indentation. The package is read, and not imported."""
    if "==" in release:
        path = lab.release_folder(release) / file
    else:
        path = Path(str(importlib.metadata.distribution(release).locate_file(file)))
    text = path.read_text(encoding="utf-8")
    node = ast.parse(text)
    for part in name.split("."):
        matches = [child for child in node.body if getattr(child, "name", None) == part]
        if not matches:  # it may be under an `if`
            matches = [child for child in ast.walk(node) if _is_function(child, part)]
        if not matches:
            raise LookupError(f"{file} of {_label(release)} does not define {name}.")
        node = matches[-1]  # the earlier ones are overloads
    code = textwrap.dedent("\n".join(text.split("\n")[node.lineno - 1 : node.end_lineno]))
    coloured = highlight(code, PythonLexer(), HtmlFormatter(nowrap=True, noclasses=True, style="xcode"))
    pairs = zip(code.split("\n"), coloured.split("\n"), strict=False)
    return [_Line(number, *pair) for number, pair in enumerate(pairs, node.lineno)]


def _is_function(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.FunctionDef) and node.name == name


def _show(title: str, rows: list[tuple[str, _Line]], context: int) -> None:
    marked = [index for index, (sign, _) in enumerate(rows) if sign != " "]
    shown = [index for index in range(len(rows)) if min(abs(index - other) for other in marked) <= context]
    plain, coloured = [], []
    for index in shown:
        if index != shown[0] and index - 1 not in shown:
            plain.append("  ...")
            coloured.append(_row(" ", "  ..."))
        sign, line = rows[index]
        margin = f"{line.number:5} {sign} "
        plain.append(margin + line.text)
        coloured.append(_row(sign, html.escape(margin) + line.coloured))
    _display(title, plain, coloured)


def _display(title: str, plain: list[str], coloured: list[str]) -> None:
    page = f"<b>{html.escape(title)}</b>{''.join(coloured)}"
    display({"text/plain": "\n".join([title, *plain]), "text/html": f"<div>{page}</div>"}, raw=True)


def _row(sign: str, content: str) -> str:
    # Both colours are fixed, so that it reads the same in a light and a dark theme.
    style = f"margin: 0; padding: 1px; border: 0; color: black; background-color: {_BACKGROUNDS[sign]}"
    return f'<pre style="{style}">{content}</pre>'
