"""Runs Sphinx on fresh sources, so that nothing of an earlier build can remain."""

import contextlib
import io
import os
import shutil
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from docs.website.sources import NAVIGATION, gather

ROOT = Path(__file__).resolve().parents[2]


class SiteError(Exception):
    """Sphinx gave a warning or an error."""


def build(repository: Path, site: Path) -> None:
    """Replace the folder `site` by the pages of `repository`."""
    if site.exists():
        shutil.rmtree(site)
    with tempfile.TemporaryDirectory() as scratch:
        sources, html, doctrees = (Path(scratch, name).resolve() for name in ("sources", "html", "doctrees"))
        gather(repository.resolve(), sources)
        arguments = [sources, html, "--conf-dir", ROOT / "docs", "--doctree-dir", doctrees]
        with contextlib.redirect_stderr(io.StringIO()) as warnings:
            status = build_main([*map(str, arguments), "--quiet", "--no-color", "--fail-on-warning"])
        if status:
            # The sources mirror the repository, so this names the file to edit.
            faults = warnings.getvalue().replace(f"{sources}{os.sep}", "")
            raise SiteError(f"{faults}The site was not built. (Its toctrees are in {NAVIGATION}.)")
        shutil.copy(html / "README.html", html / "index.html")
        shutil.copytree(html, site)
