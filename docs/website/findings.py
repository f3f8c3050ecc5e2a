"""The findings page, from data/cases.json."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from myst_parser.slugs import github_slugify

from docs.website.markdown import escape, link, passages

Entry = dict[str, Any]

INTRODUCTION = """\
# Findings

Each of these bugs was reproduced on the simulator. *On hardware* says whether it has also been seen on a real GPU:
[the hardware page](hardware.md) has the runs. *GPUs* is how many it takes, real or simulated.
This page is generated from [data/cases.json](../data/cases.json).
"""
SCRIPTS = """\
Each [script](../data/README.md#the-findings-scripts) needs only torch and the package at fault.
"""


@dataclass(frozen=True)
class Bug:
    """Every field but `anchor` is Markdown."""

    anchor: str
    title: str
    packages: str
    reproduction: str
    gpus: str
    on_hardware: str
    details: dict[str, str]


def page(repository: Path) -> str:
    data = json.loads((repository / "data/cases.json").read_text(encoding="utf-8"))
    notebooks = repository / "notebooks"
    cases = [_case(entry, notebooks) for entry in data["cases"]]
    # A release with a name is a finding, even where it is listed under a case.
    findings = [
        _finding(entry, release, notebooks)
        for entry in data["findings"] + data["cases"]
        for release in entry["releases"]
        if "name" in release
    ]
    parts = [INTRODUCTION, "## The cases", _table(cases, "Notebook")]
    parts += ["## In today's releases", SCRIPTS, _table(findings, "Script")]
    parts += ["## Details", *map(_section, cases + findings)]
    return "\n\n".join(parts)


def _case(entry: Entry, notebooks: Path) -> Bug:
    (notebook,) = notebooks.glob(f"{entry['case']:02}_*.ipynb")
    releases = [release for release in entry["releases"] if "name" not in release]
    reproduction = link(f"notebook {notebook.name[:2]}", f"../notebooks/{notebook.name}")
    details = {
        "What happens": escape(entry["cause"]),
        "Affects": " ".join(map(_affects, releases)),
        "Remedy": escape(entry["remedy"]),
        "Reproduction": f"{reproduction}, with {escape(entry['reproduced_in'])}",
        "Related": _links(entry),
    }
    title, packages = escape(f"{entry['case']}. {entry['title']}"), escape(entry["reproduced_in"])
    return Bug(f"case-{entry['case']}", title, packages, reproduction, *_hardware(entry), details)


def _finding(entry: Entry, release: Entry, notebooks: Path) -> Bug:
    name = Path(release["script"]).name
    script = link(name, f"../data/{release['script']}")
    details = {
        "Affects": _affects(release),
        "Remedy": escape(entry["remedy"]),
        "Reproduction": f"{script}, explained in {link('notebook 07', _place_of(name, notebooks))}",
        "Related": _links(entry),
    }
    anchor, title = github_slugify(release["name"]), escape(entry["title"])
    return Bug(anchor, title, _package(release), script, *_hardware(release), details)


def _hardware(entry: Entry) -> tuple[str, str]:
    state = "**confirmed**" if entry["confirmed_on_hardware"] else "not confirmed"
    return escape(entry["gpus"]), state


def _package(release: Entry) -> str:
    return escape(f"{release['package']} {', '.join(release['checked'])}")


def _affects(release: Entry) -> str:
    fix = f"Fixed in {release['fixed_in']}." if release["fixed_in"] else "No release is known to fix it."
    return f"{_package(release)}, when {escape(release['when'])}. {escape(fix)}"


def _links(entry: Entry) -> str:
    return ", ".join(link(_short(url), url) for url in entry["links"])


def _short(url: str) -> str:
    if thread := re.fullmatch(r"https://github.com/([^/]+/[^/]+)/(?:issues|pull)/(\d+)", url):
        return f"{thread[1]}#{thread[2]}"
    return url.rpartition("/")[2] or url


def _place_of(script: str, notebooks: Path) -> str:
    """The section of notebook 07 that shows a script."""
    (notebook,) = notebooks.glob("07_*.ipynb")
    heading = ""
    for passage in passages(notebook):
        if f"/{script})" in passage and heading:
            return f"../notebooks/{notebook.name}#{github_slugify(heading)}"
        for found in re.findall(r"^### (.*)", passage, re.MULTILINE):
            heading = found
    return f"../notebooks/{notebook.name}"


def _table(bugs: list[Bug], reproduction: str) -> str:
    rows = [["Bug", "Checked in", "On hardware", "GPUs", reproduction], ["---"] * 5]
    for bug in bugs:
        rows.append(
            [f"[{bug.title}](#{bug.anchor})", bug.packages, bug.on_hardware, bug.gpus, bug.reproduction]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _section(bug: Bug) -> str:
    details = {**bug.details, "GPUs needed": bug.gpus, "On hardware": bug.on_hardware}
    lines = [f"- **{label}:** {text}" for label, text in details.items() if text]
    return "\n".join([f"({bug.anchor})=", f"### {bug.title}", "", *lines])
