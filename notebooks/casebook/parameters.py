"""Checks a notebook's parameters, so that a bad one gives one line at once and no traceback cells later."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any, NamedTuple

from packaging.version import VERSION_PATTERN, Version

from casebook.kernel import SetupError
from devsafe import lab


class Rule(NamedTuple):
    allowed: str  # ends the sentence "Set it to ..."
    accepts: Callable[[Any], Any]


def check(values: Mapping[str, Any], /, **rules: Rule) -> None:
    """Hold each name in `rules` to its rule. `values` is the notebook's `globals()`."""
    for name, rule in rules.items():
        if name not in values:
            raise SetupError(f"{name} is not set. Set it to {rule.allowed}, and run the cell of parameters.")
        if not rule.accepts(values[name]):
            raise SetupError(f"{name} is {values[name]!r}. Set it to {rule.allowed}.")


def _is_within(value: Any, kind: type, least: float, most: float = math.inf) -> bool:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and least <= value <= most and value != math.inf


def whole(least: int) -> Rule:
    return Rule(f"a whole number, {least} or more", lambda value: _is_within(value, Integral, least))


def number(least: float, meaning: str) -> Rule:
    return Rule(f"a number, {least} or more, {meaning}", lambda value: _is_within(value, Real, least))


def one_of(*choices: str) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: value in choices)


def text(pattern: str, allowed: str) -> Rule:
    return Rule(allowed, lambda value: re.fullmatch(pattern, str(value)))


def list_of(rule: Rule, least: int = 1) -> Rule:
    def accepts(values: Any) -> bool:
        if not isinstance(values, list | tuple | range) or not all(map(rule.accepts, values)):
            return False
        return least <= len(values) == len(set(values))

    return Rule(f"a list of {least} or more different entries, each {rule.allowed}", accepts)


def release_of(package: str, *known: str, oldest: str = "0") -> Rule:
    """A release other than the `known` ones is installed now, which is the way to learn that it exists."""

    def accepts(value: Any) -> bool:
        if not isinstance(value, str) or not re.fullmatch(VERSION_PATTERN, value, re.VERBOSE):
            return False
        try:
            return value in known or (
                Version(value) >= Version(oldest) and lab.release_folder(f"{package}=={value}")
            )
        except lab.ReleaseError:
            return False

    since = f", from {oldest} on," if oldest != "0" else ""
    return Rule(f"a release of {package}{since} that pip can install, such as {known[0]!r}", accepts)


def _is_model(name: Any) -> bool:
    if not isinstance(name, str | PurePath) or not name:
        return name == ""
    import transformers

    try:
        return type(transformers.AutoConfig.from_pretrained(name)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    except (OSError, ValueError):
        return False


FLAG = Rule("True or False", lambda value: value in (True, False))
FRACTION = Rule("a number from 0 to 1", lambda value: _is_within(value, Real, 0, 1))
SEED = Rule("a whole number from 0 to 2**32 - 1", lambda value: _is_within(value, Integral, 0, 2**32 - 1))
MASK = text(r"(?!.*(\d).*\1)[0-3](,[0-3])*", "some of the GPUs 0 to 3, each once, such as '2,3'")
MODEL = Rule("'' for a tiny random model, or the folder or Hub name of a causal language model", _is_model)
