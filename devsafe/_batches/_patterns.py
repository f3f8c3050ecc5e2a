"""Matches the key names and dotted glob paths of `skip` and `tensorize`, one level of a batch at a time."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from devsafe._batches._kinds import Hidden, Index

Selection = str | Iterable[str]
_POSITION = re.compile(r"\[(\d+|\*)\]")


class Patterns(NamedTuple):
    """The patterns as seen from one place in a batch."""

    names: tuple[str, ...] = ()  # match a key at any depth
    paths: frozenset[tuple[str, ...]] = frozenset()  # what is left of each dotted path
    matched: bool = False

    def enter(self, key: Any) -> "Patterns":
        """The patterns as seen from the entry `key`."""
        if self.matched or not self.names or isinstance(key, Hidden):
            return self
        if isinstance(key, Index):
            # A path may leave out list positions: "images.mask" means "images.*.mask".
            paths = self.paths | _advance(self.paths, str(key)) if self.paths else self.paths
        elif any(key == name or fnmatchcase(str(key), name) for name in self.names):
            return _MATCHED
        else:
            paths = self.paths
            for segment in str(key).split("."):
                paths = _advance(paths, segment)
        return _MATCHED if () in paths else Patterns(self.names, paths)


_MATCHED = Patterns(matched=True)
NOTHING = Patterns()


def parse(selection: Selection, argument: str) -> Patterns:
    names = (
        tuple(selection)
        if isinstance(selection, Iterable) and not isinstance(selection, str)
        else (selection,)
    )
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'{argument} takes key names or dotted paths, such as ["meta.*"], not {selection!r}.')
    paths = (tuple(_dotted(name).split(".")) for name in names)
    return Patterns(names, frozenset(path for path in paths if len(path) > 1 or path[0].isdigit()))


def _dotted(name: str) -> str:
    """Errors print "tokens[3]", so that form is a path too."""
    return _POSITION.sub(r".\1", name).removeprefix(".")


def _advance(paths: frozenset[tuple[str, ...]], segment: str) -> frozenset[tuple[str, ...]]:
    rest = set()
    for path in paths:
        if not path:
            rest.add(path)
        elif path[0] == "**":
            rest |= {path, *_advance(frozenset({path[1:]}), segment)}
        elif fnmatchcase(segment, path[0]):
            rest.add(path[1:])
    return frozenset(rest)
