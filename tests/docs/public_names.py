"""Finds the public names, and what their docstrings lack. As a program, it prints both as JSON."""

import dataclasses
import inspect
import json
import pkgutil
import re

from sphinx.ext.autodoc.mock import mock, undecorate

import devsafe.integrations

MODULES = ["devsafe", "devsafe.lab", "devsafe.relay", "devsafe.sanitizer", "devsafe.sim"]
MODULES += [
    f"devsafe.integrations.{found.name}" for found in pkgutil.iter_modules(devsafe.integrations.__path__)
]
# The library makes these, so their constructors are internal.
RESULTS = {"Parcel", "Transfer"}
# Their methods are for their frameworks to call.
PLUGINS = {"Engine", "WeightScheme"}
INTERNAL_METHODS = {"from_dict"}


def entries(thing, section):
    """The names that a section of the docstring describes, or None if there is no such section."""
    found = re.search(
        rf"^{section}:\n((?:    .*\n|\n)+)", f"{inspect.cleandoc(thing.__doc__)}\n", re.MULTILINE
    )
    if found:
        return set(re.findall(r"^    \**(\w+)(?: \(.*?\))?:", found[1], re.MULTILINE))


def argument_faults(thing, function):
    parameters = set(inspect.signature(function).parameters) - {"self", "cls"}
    described = entries(thing, "Args") or set()
    yield from (f"Args lacks {name}" for name in sorted(parameters - described))
    yield from (f"Args has {name}, which is no parameter" for name in sorted(described - parameters))
    if re.search(r"\braise \w+\(", inspect.getsource(function)) and entries(thing, "Raises") is None:
        yield "no Raises"


def function_faults(function):
    yield from argument_faults(function, function)
    has_result = inspect.signature(function).return_annotation not in (None, "None")
    if has_result and entries(function, "Returns") is None and entries(function, "Yields") is None:
        yield "no Returns"


def class_faults(cls):
    if dataclasses.is_dataclass(cls):
        fields = {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
        yield from (
            f"Attributes lacks {name}" for name in sorted(fields - (entries(cls, "Attributes") or set()))
        )
    elif not issubclass(cls, BaseException) and cls.__name__ not in RESULTS:
        yield from argument_faults(cls, cls.__init__)
    if cls.__name__ in PLUGINS:
        return
    for name, member in vars(cls).items():
        is_method = inspect.isroutine(member)
        if (
            name.startswith("_")
            or name in INTERNAL_METHODS
            or not (is_method or isinstance(member, property))
        ):
            continue
        if not member.__doc__:
            yield f"{name}: no docstring"
        elif is_method:
            yield from (f"{name}: {fault}" for fault in function_faults(getattr(cls, name)))


def faults(thing):
    if not thing.__doc__:
        return ["no docstring"]
    found = list(class_faults(thing) if inspect.isclass(thing) else function_faults(thing))
    if entries(thing, "Example") is None or ">>>" not in thing.__doc__:
        found.append("no Example")
    if "+SKIP" in thing.__doc__:
        found.append("an example is skipped")
    return found


def survey():
    """Each public name's faults, and each docstring with an example: a method may have one too."""
    found, examples = {}, {}
    with mock(["ray", "tensordict", "torchrl", "verl"]):
        for module in MODULES:
            for short in pkgutil.resolve_name(module).__all__:
                name = f"{module}.{short}"
                thing = undecorate(pkgutil.resolve_name(name))
                found[name] = faults(thing) if callable(thing) else []
                members = vars(thing) if inspect.isclass(thing) else {}
                owners = {name: thing, **{f"{name}.{key}": member for key, member in members.items()}}
                examples |= {
                    key: owner.__doc__ for key, owner in owners.items() if ">>>" in (owner.__doc__ or "")
                }
    return {"faults": found, "examples": examples}


if __name__ == "__main__":
    print(json.dumps(survey()))
