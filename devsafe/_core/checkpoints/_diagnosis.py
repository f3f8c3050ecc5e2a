"""Says why torch.load(weights_only=True) refused a file, and what will open it."""

import pickle
import re
import zipfile
from typing import BinaryIO

import torch

from devsafe._core.checkpoints._files import FETCH_AGAIN

# What torch's readers say when a file ends early or its zip structure is broken.
_CUT_SHORT = re.compile("unexpected EOF|PytorchStreamReader")
# From 2.16, torch says this without having read the file.
_OLD_FORMAT = "not in the zipfile format"
# The two ways in which torch's error names a class or function that it does not allow.
_REFUSED_NAME = re.compile(r"(?:GLOBAL |Can only build.*<class ')([\w.]+)")
# The names that torch's unpickler cannot use even after add_safe_globals.
_NEVER_ALLOWED = re.compile(r"(sys|os|posix|nt)\.|collections\.(defaultdict|deque)|builtins\.getattr")
_DOTTED_NAME = re.compile(r"[\w.]+")
_UNCHECKED = "read it with torch.load(path, map_location='cpu', weights_only=False)"


def diagnose(file: BinaryIO, error: Exception) -> str:
    """The rest of a sentence that starts with the file's name. `file` is where torch stopped reading."""
    if _OLD_FORMAT in str(error):
        cause = f"has the format from before torch 1.6, which weights_only=True refuses in torch {torch.__version__}"
        return f"{cause}. If you trust it, {_UNCHECKED}."
    was_read_to_its_end = not file.read(1)
    if was_read_to_its_end or _CUT_SHORT.search(str(error)):
        return f"is truncated or damaged ({error!r:.200}). {FETCH_AGAIN}"
    names = _refused_names(file, error)
    if names and all(map(_can_be_allowed, names)):
        return f"holds more than plain data. If you trust it, run {_allowing(names)} first, or {_UNCHECKED}."
    if names:
        cause = f"holds {', '.join(names)}, which weights_only=True refuses"
    elif isinstance(error, pickle.UnpicklingError):
        cause = "has a class or pickle protocol that weights_only=True refuses"
    else:
        cause = f"cannot be read with weights_only=True ({error!r:.200})"
    return f"{cause}. If you trust it, {_UNCHECKED}."


def _refused_names(file: BinaryIO, error: Exception) -> list[str]:
    first = _REFUSED_NAME.search(str(error))
    if first is None:
        return []
    # torch stops at the first name that it refuses, and can list the others only for a zip file.
    if not zipfile.is_zipfile(file):
        return [first[1]]
    file.seek(0)
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)) or [first[1]]


def _can_be_allowed(name: str) -> bool:
    # The name comes from the file and goes into code that the user will run, so it must be only a name.
    return bool(_DOTTED_NAME.fullmatch(name)) and not _NEVER_ALLOWED.match(name)


def _allowing(names: list[str]) -> str:
    """A line of Python that allows these classes and functions."""
    modules = {"torch"}
    allowed = []
    for name in names:
        expression = name.replace("numpy.core.", "numpy._core.")  # NumPy 2 renamed that package.
        module = expression.rpartition(".")[0]
        modules.add(module or "builtins")
        expression = expression.removeprefix("builtins.")
        if module.startswith(("numpy._core", "pathlib")):
            # These have moved between releases, so a pair also gives the name that the file uses.
            expression = f"({expression}, {name!r})"
        allowed.append(expression)
    if "numpy.dtype" in names:  # Each dtype has a class of its own, which the file does not name.
        allowed.append("*(type(numpy.dtype(code)) for code in numpy.typecodes['All'])")
    imports = ", ".join(sorted(modules))
    return f"import {imports}; torch.serialization.add_safe_globals([{', '.join(allowed)}])"
