"""How a check is declared, and how it says that the machine did something else."""

import contextlib
import importlib
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from devsafe._tools.verify import topics
from devsafe._tools.verify.rig import Rig

CUDA_LIKE = ("cuda", "rocm")
WITH_STREAMS = (*CUDA_LIKE, "npu", "xpu")
CAN_FORK = ("linux", "wsl2")

# It may return a remark for the record.
Body = Callable[..., str | None]


class Difference(Exception):
    """The machine did not do what the check states."""


@dataclass(frozen=True)
class Check:
    topic: str
    name: str
    statement: str
    body: Body
    cases: tuple[str | None, ...]
    backends: tuple[str, ...] | None
    platforms: tuple[str, ...] | None
    cards: int
    package: str | None = None

    def obstacle(self, rig: Rig) -> str | None:
        """Why the check does not apply to this machine."""
        if rig.count < self.cards:
            return f"needs {self.cards} GPU(s)"
        if self.backends and rig.backend not in self.backends:
            return f"is for {', '.join(self.backends)}"
        if self.platforms and rig.platform not in self.platforms:
            return f"is for {', '.join(self.platforms)}"
        if self.package and importlib.util.find_spec(self.package) is None:
            return f"needs {self.package}"
        return None

    def run(self, rig: Rig, case: str | None) -> str | None:
        if case is None:
            return self.body(rig)
        return self.body(rig, case)


_declared: dict[tuple[str, str], Check] = {}


def check(
    cases: Iterable[str] = (),
    *,
    backends: tuple[str, ...] | None = None,
    platforms: tuple[str, ...] | None = None,
    cards: int = 1,
    package: str | None = None,
) -> Callable[[Body], Body]:
    """Declare `body(rig)`, or `body(rig, case)` for each of `cases`. Its docstring states the behaviour."""

    def declare(body: Body) -> Body:
        topic, name = body.__module__.rpartition(".")[2], body.__name__
        statement = (inspect.getdoc(body) or name).partition("\n")[0]
        each = tuple(cases) or (None,)
        _declared[topic, name] = Check(
            topic, name, statement, body, each, backends, platforms, cards, package
        )
        return body

    return declare


def all_checks() -> list[Check]:
    for module in pkgutil.iter_modules(topics.__path__):
        importlib.import_module(f"{topics.__name__}.{module.name}")
    return sorted(_declared.values(), key=lambda check: check.topic)


def expect(what: str, found: Any, expected: Any) -> None:
    """Unlike `assert`, this survives `python -O` and says what was found."""
    if found != expected:
        raise Difference(f"{what}: found {found!r}, expected {expected!r}")


@contextlib.contextmanager
def raises(kind: type[Exception], text: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        if text not in str(error):
            raise Difference(f"the error does not say {text!r}, but: {error}") from error
    else:
        raise Difference(f"no {kind.__name__} was raised")
