"""Reads links from Markdown and notebooks, and writes text into Markdown."""

import json
import re
import string
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from markdown_it import MarkdownIt

PARSER = MarkdownIt("commonmark").enable("table")


def escape(text: object) -> str:
    """Markdown that shows `text` as it is, on one line."""
    return re.sub(f"[{re.escape(string.punctuation)}]", r"\\\g<0>", " ".join(str(text).split()))


def link(text: object, target: str) -> str:
    return f"[{escape(text)}]({quote(target, safe=':/#?=&%')})"


def passages(page: Path) -> Iterator[str]:
    """A page's Markdown. In a notebook, that is its text cells and its Markdown outputs."""
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        yield text
        return
    for cell in json.loads(text)["cells"]:
        if cell["cell_type"] == "markdown":
            yield "".join(cell["source"])
        for output in cell.get("outputs", []):
            yield "".join(output.get("data", {}).get("text/markdown", ""))


def linked_paths(passage: str) -> Iterator[str]:
    """The relative paths of the links and images in `passage`."""
    for block in PARSER.parse(passage):
        for token in block.children or []:
            url = urlsplit(str(token.attrGet("href") or token.attrGet("src") or ""))
            if url.path and not url.scheme and not url.netloc:
                yield unquote(url.path)
