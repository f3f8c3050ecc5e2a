"""`make site`: the pages are whole, lead somewhere, and need no other host."""

import json
import re
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

from tests.processes import ROOT, run

BUILD = """
import sys
from pathlib import Path
from docs.website.build import build

sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
build(Path(sys.argv[1]), Path(sys.argv[2]))
"""
MARKUP = "<script>a()</script> *b* `c` [d](e) | {f}`g` &amp; \\ __h__ --i"


class Outline(HTMLParser):
    """A page's anchors, its links, and what it loads. Building a tree of every page takes much longer."""

    def __init__(self, page):
        super().__init__()
        self.anchors, self.links, self.loads = {""}, set(), set()
        self.feed(page.read_text())

    def handle_starttag(self, tag, attrs):
        for name, value in attrs:
            if name == "id":
                self.anchors.add(value)
            elif name in ("href", "src"):
                (self.links if tag == "a" else self.loads).add(value)


def parse(page):
    return BeautifulSoup(page.read_text(), "html.parser")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "deleted.html").write_text("from an earlier build")
    run("-c", BUILD, ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def pages(site):
    return {page: Outline(page) for page in site.rglob("*.html")}


def test_nothing_of_an_earlier_build_remains(site):
    assert not (site / "deleted.html").exists()


def test_every_link_and_anchor_leads_somewhere(site, pages):
    anchors = {page: outline.anchors for page, outline in pages.items()}
    broken = set()
    for page, outline in pages.items():
        for url in map(urlsplit, outline.links | outline.loads):
            if url.scheme:
                continue
            target = (page.parent / unquote(url.path or page.name)).resolve()
            is_there = target.is_file() and site in target.parents
            if not is_there or unquote(url.fragment) not in anchors.get(target, {""}):
                broken.add(f"{page.relative_to(site)}: {url.geturl()}")
    assert site / "index.html" in pages
    assert broken == set()


def test_nothing_is_loaded_from_another_host(site, pages):
    urls = {url for outline in pages.values() for url in outline.loads}
    for sheet in site.rglob("*.css"):
        urls.update(re.findall(r"""(?:url\(|@import )["']?([^"')]*)""", sheet.read_text()))
    assert urls
    assert [url for url in urls if urlsplit(url).netloc] == []


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_has_its_figures(site, notebook):
    figures = parse(site / "notebooks" / f"{notebook.stem}.html").select(".cell_output img")
    assert len(figures) == notebook.read_text().count('"image/png"') > 0


def test_each_finding_has_its_script_and_its_state_on_hardware(site):
    data = json.loads((ROOT / "data/cases.json").read_text())
    releases = [release for entry in data["findings"] + data["cases"] for release in entry["releases"]]
    findings = [release for release in releases if "script" in release]
    cases, table = parse(site / "docs/findings.html").select("article tbody")
    assert len(cases.select("tr")) == len(data["cases"])
    for finding, row in zip(findings, table.select("tr"), strict=True):
        *_, state, gpus, script = row.select("td")
        assert gpus.text == str(finding["gpus"])
        assert (state.text == "confirmed") == finding["confirmed_on_hardware"]
        shown = parse(site / "docs" / script.a["href"]).select_one("article pre")
        assert shown.text == (ROOT / "data" / finding["script"]).read_text()


def test_the_reference_shows_docstrings_under_public_names(site):
    reference = parse(site / "docs/reference/api.html")
    for name in ("devsafe.move", "devsafe.WeightPublisher.publish"):
        assert "Parameters" in reference.find(id=name).find_next_sibling("dd").text
    assert reference.find(id="devsafe.lab.Program")
    assert [
        sig["id"] for sig in reference.select("dt.sig") if "**kwargs" in sig.text
    ] == []  # from a mocked base
    assert "checkpoint_engine" in reference.find(id="devsafe.integrations.verl.Engine").parent.text


@pytest.fixture
def repository(tmp_path):
    """One case, and the pages that the findings page links to."""
    case = {"case": 1, "title": MARKUP, "cause": MARKUP, "remedy": MARKUP, "links": [], "releases": []}
    case |= {"reproduced_in": MARKUP, "gpus": 2, "confirmed_on_hardware": True}
    cell = {"cell_type": "markdown", "metadata": {}, "source": "# A case"}
    files = {
        "README.md": "# Home\n",
        "docs/hardware.md": "# Hardware\n",
        "docs/website/navigation.txt": "```{toctree}\n:glob:\n\n*/*\n```\n",
        "data/README.md": "# Data\n## The findings' scripts\n",
        "data/cases.json": json.dumps({"cases": [case], "findings": []}),
        "notebooks/01_case.ipynb": json.dumps(
            {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [cell]}
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_findings_text_stays_text(repository):
    run("-c", BUILD, repository, repository / "site")
    article = parse(repository / "site/docs/findings.html").article
    assert [cell.text for cell in article.select("td")] == [
        f"1. {MARKUP}",
        MARKUP,
        "confirmed",
        "2",
        "notebook 01",
    ]
    assert article.text.count(MARKUP) == 6


def test_a_broken_link_stops_the_build_and_is_named(repository):
    (repository / "docs/hardware.md").write_text("# Hardware\n\n[a](../gone.py), [b](../README.md#gone)\n")
    error = run("-c", BUILD, repository, repository / "site", status=1).stderr
    assert len(re.findall(r"(?<!/)docs/hardware.md:3: .*gone", error)) == 2
    assert not (repository / "site").exists()
