"""Ways to put the simulator's objects where torch keeps its own."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn


def assign(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def replace_everywhere(*pairs: tuple[object, Any]) -> None:
    """For each (old, new), also reach the parts of torch that took a reference before the simulator came."""
    new_for = {id(old): new for old, new in pairs}
    for owner in _owners():
        if not isinstance(owner, type) and new_for.keys().isdisjoint(map(id, list(vars(owner).values()))):
            continue  # Nearly every module, and each simulated process pays for this search.
        for name, value in list(vars(owner).items()):
            if id(value) in new_for:
                setattr(owner, name, new_for[id(value)])
            elif type(value) is staticmethod and id(value.__func__) in new_for:
                setattr(owner, name, staticmethod(new_for[id(value.__func__)]))


def _owners() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "torch" or not hasattr(module, "__dict__"):
            continue
        yield module
        if name.startswith("torch._dynamo"):  # it keeps tables of device functions in classes
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    yield value


def refusal(what: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"{what} cannot be simulated by devsafe. {instead}, or run this on real hardware."
        )

    return refuse


def nothing(*args: object, **kwargs: object) -> None:
    """For a call that has no effect that a program could see."""


def notice(text: str) -> None:
    """Not a warning, which a test suite may turn into an error."""
    print(f"devsafe: {text}", file=sys.stderr, flush=True)
