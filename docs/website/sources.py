"""Gathers Sphinx's sources in a folder that mirrors the repository, so that links work as they do on GitHub.

A linked file, such as `examples/ray_worker.py`, becomes a page `examples/ray_worker.py.md`. MyST resolves a
link to a page's name without its suffix, so no link is rewritten. The same goes for folders.
"""

import shutil
from pathlib import Path

from docs.website import findings
from docs.website.markdown import escape, link, linked_paths, passages

PAGES = ["README.md", "CHANGELOG.md", "data/README.md", "docs/**/*.md", "notebooks/*.ipynb"]
NAVIGATION = "docs/website/navigation.txt"
FINDINGS = "docs/findings.md"
IMAGES = {".png", ".jpg", ".svg"}
LANGUAGES = {".py": "python", ".json": "json", ".yml": "yaml", ".toml": "toml", ".sh": "bash", ".h": "cpp"}
OUTSIDE_THE_MANUAL = "---\norphan: true\nnosearch: true\nhide-toc: true\n---\n"


def gather(repository: Path, sources: Path) -> None:
    pages = [page.relative_to(repository) for pattern in PAGES for page in repository.glob(pattern)]
    for page in pages:
        _copy(repository / page, sources / page)
    _write(sources / FINDINGS, findings.page(repository))
    front = [(repository / name).read_text(encoding="utf-8") for name in ("README.md", NAVIGATION)]
    _write(sources / "README.md", "\n".join(front))

    for page in [*pages, Path(FINDINGS)]:
        for passage in passages(sources / page):
            for path in linked_paths(passage):
                target = (repository / page.parent / path).resolve()
                # Sphinx reports the links that this leaves without a page.
                if target.exists() and repository in target.parents:
                    _add(repository, target.relative_to(repository), sources)


def _add(repository: Path, path: Path, sources: Path) -> None:
    original, page = repository / path, sources / f"{path}.md"
    if page.exists() or (sources / path).is_file():
        return
    heading = f"{OUTSIDE_THE_MANUAL}# {escape(path.as_posix())}\n\n"
    if original.is_dir():
        _write(page, heading + _listing(repository, path, sources))
    elif path.suffix in IMAGES:
        _copy(original, sources / path)
    else:
        # Outside the mirror, where a link to it would become a download and not lead to its page.
        _copy(original, sources / "_files" / path)
        copy, language = f"/_files/{path.as_posix()}", LANGUAGES.get(path.suffix, "text")
        listing = f"```{{literalinclude}} {copy}\n:language: {language}\n```\n"
        _write(page, f"{heading}{{download}}`Download <{copy}>`\n\n{listing}")


def _listing(repository: Path, folder: Path, sources: Path) -> str:
    """Only the folder's own files get pages: a link to `tests` must not bring in all that lies below."""
    lines = []
    for entry in sorted((repository / folder).iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            lines.append(f"- {escape(entry.name)}/\n")
        else:
            _add(repository, folder / entry.name, sources)
            lines.append(f"- {link(entry.name, f'{folder.name}/{entry.name}')}\n")
    return "".join(lines)


def _copy(original: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(original, copy)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
