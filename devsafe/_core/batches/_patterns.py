"""Matches the key names and dotted glob paths of `skip` and `tensorize`, one level of a batch at a time."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

Selection = str | Iterable[str]
_POSITION = re.compile(r"\[(\d+|\*)\]")


class Index(int):
    """The key of an item in a sequence, as opposed to an integer key of a mapping."""


class Hidden(str):
    """The key of an entry that paths leave out, such as the `data` of a UserDict."""


class Patterns(NamedTuple):
    """The patterns as seen from one place in a batch."""

    names: tuple[str, ...] = ()  # match a key at any depth
    paths: frozenset[tuple[str, ...]] = frozenset()  # what is left of each dotted path
    matched: bool = False  # this place, or one that leads to it, is selected

    def enter(self, key: Any) -> "Patterns":
        """The patterns as seen from the entry `key`."""
        if self.matched or not self.names or isinstance(key, Hidden):
            return self
        paths = self.paths
        if isinstance(key, Index):
            # A path may leave out list positions: "images.mask" means "images.*.mask".
            paths |= _advance(paths, str(key))
        elif any(key == name or fnmatchcase(str(key), name) for name in self.names):
            return Patterns(matched=True)
        else:
            for segment in str(key).split("."):
                paths = _advance(paths, segment)
        if () in paths:
            return Patterns(matched=True)
        return Patterns(self.names, paths)


NOTHING = Patterns()


def parse(selection: Selection, argument: str) -> Patterns:
    if selection == ():  # The default should cost a small batch nothing.
        return NOTHING
    if isinstance(selection, str) or not isinstance(selection, Iterable):
        selection = [selection]
    names = tuple(selection)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'{argument} takes key names or dotted paths, such as ["meta.*"], not {selection!r}.')
    paths = set()
    for name in names:
        # Errors print "tokens[3]", so that is read as "tokens.3".
        dotted = _POSITION.sub(r".\1", name).removeprefix(".")
        if "." in dotted or dotted.isdigit():
            paths.add(tuple(dotted.split(".")))
    return Patterns(names, frozenset(paths))


def _advance(paths: frozenset[tuple[str, ...]], segment: str) -> frozenset[tuple[str, ...]]:
    """What is left of each path that allows `segment` as its next step. An empty path has matched."""
    rest = set()
    for path in paths:
        if not path:
            rest.add(path)
        elif path[0] == "**":
            rest |= {path, *_advance(frozenset({path[1:]}), segment)}
        elif fnmatchcase(segment, path[0]):
            rest.add(path[1:])
    return frozenset(rest)
