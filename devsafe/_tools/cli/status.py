"""Show this user's weight publishers, and how far each subscriber lags."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import devsafe

_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write the report as JSON")


def run(args: argparse.Namespace) -> int:
    from devsafe._ipc import _regions

    try:
        report = {"format": _FORMAT, "folder": _regions.folder(), "publishers": _publishers()}
    except devsafe.DevsafeError as error:
        print(f"devsafe: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=1) if args.json else "\n".join(_lines(report)))
    return 0


def _publishers() -> list[dict[str, Any]]:
    """It only reads: it pins no version, joins no roster and removes no file."""
    from devsafe._ipc import _regions
    from devsafe._weights import _channel, _roster

    found = []
    for path in _regions.find(""):
        # The publisher may be just starting or ending.
        with contextlib.suppress(devsafe.PeerGoneError), contextlib.closing(_regions.Region(path)) as region:
            head = _channel.head_in(region)
            if head is None:
                continue
            manifest = head.manifest
            # The subscribers come first, so that none can be ahead of the version.
            subscribers = _roster.living(manifest.run_id)
            version = head.words[_channel.VERSION]
            published_at = head.words[_channel.PUBLISHED_AT] / 1e9
            found.append(
                {
                    "name": manifest.name,
                    "run_id": manifest.run_id,
                    "transport": "ipc" if manifest.card else "host",
                    "bytes": manifest.nbytes,
                    "version": version,
                    "published_at": published_at if version else None,
                    "age_seconds": time.time() - published_at if version else None,
                    "publish_seconds": head.words[_channel.DURATION] / 1e9 if version else None,
                    "subscribers": [{**one._asdict(), "lag": version - one.version} for one in subscribers],
                }
            )
    return sorted(found, key=lambda publisher: publisher["name"])


def _lines(report: dict[str, Any]) -> Iterator[str]:
    if not report["publishers"]:
        yield f"No publisher is running for this user in {report['folder']}."
    for publisher in report["publishers"]:
        # As a literal, a name cannot hold a line break or a terminal's escape code.
        yield "{name!r}: run {run_id}, {bytes:,} bytes a version, by {transport}".format(**publisher)
        if publisher["version"]:
            latest = "  version {version}, published {age_seconds:,.1f} s ago in {publish_seconds:.3f} s"
            yield latest.format(**publisher)
        else:
            yield "  nothing published yet"
        for subscriber in publisher["subscribers"]:
            yield "  pid {pid}: version {version}, {lag} behind, for {seconds:,.1f} s".format(**subscriber)
        if not publisher["subscribers"]:
            yield "  no subscribers"
