"""The statement that a site's line belongs to, which stays the same when the file is edited or formatted around it."""

import ast
import copy
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from devsafe.sanitizer.report._findings import Site

_BODIES = ("body", "handlers", "orelse", "finalbody", "cases")


class Statement(NamedTuple):
    """Of a compound statement, only the head."""

    text: str  # as Python prints it: on one line, and with no comments
    function: str  # with its classes; empty at the top of a file
    lines: range
    source: str  # as it is written


def statement_at(site: Site) -> Statement:
    around = [statement for statement in statements(site.file) if site.line in statement.lines]
    return around[-1] if around else Statement(site.code, "", range(0), site.code)


def statements(file: str) -> list[Statement]:
    """Empty if there is no such source, as for `python -c`."""
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parse(source: str) -> list[Statement]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them when it ran the file.
            return list(_below(ast.parse(source), "", source.split("\n")))
    except SyntaxError:  # a notebook's cell with magics
        return []


def _below(parent: ast.AST, function: str, lines: list[str]) -> Iterator[Statement]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt):
            head, last = copy.copy(node), node.end_lineno or node.lineno
            if body := getattr(node, "body", None):
                last = max(node.lineno, body[0].lineno - 1)
            vars(head).update({name: [] for name in _BODIES if hasattr(node, name)})
            source = "\n".join(lines[node.lineno - 1 : last])
            yield Statement(ast.unparse(head).strip(), function, range(node.lineno, last + 1), source)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _below(node, f"{function}.{node.name}".lstrip("."), lines)
        elif not isinstance(node, ast.expr):
            yield from _below(node, function, lines)
