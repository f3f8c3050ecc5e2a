"""What a caller tells a new process about the program that it is to become."""

import os
import resource
from dataclasses import dataclass

# Python, the loader and torch read these as they start, which a fork is too late for.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "OMP_", "MKL_", "OPENBLAS_", "TORCH")
_READ_LATER = ("PYTHONPATH", "PYTHONWARNINGS", "TORCHELASTIC_", "TORCH_NCCL_", "TORCHINDUCTOR_CACHE_DIR")
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


@dataclass
class Launch:
    command: list[str]  # the whole command line
    flags: list[str]  # Python's own options in it
    program: list[str]  # the rest: a file, `-m MODULE` or `-c CODE`, and its arguments
    env: dict[str, str]
    cwd: str
    descriptors: list[int]  # the number that each descriptor sent along is to have
    group: int | None  # the process group to join: 0 for a new one, None for a new session
    umask: int
    ignored_signals: list[int]
    blocked_signals: list[int]

    def python_path(self) -> list[str]:
        if not self.env.get("PYTHONPATH"):
            return []
        entries = self.env["PYTHONPATH"].split(os.pathsep)
        return [os.path.normpath(os.path.join(self.cwd, entry)) for entry in entries]

    def warning_options(self) -> list[str]:
        """What Python puts in sys.warnoptions."""
        options = self.env.get("PYTHONWARNINGS", "").split(",")
        options += [flag.removeprefix("-W") for flag in self.flags if flag.startswith("-W")]
        return list(dict.fromkeys(filter(None, options)))

    def first_path(self) -> str:
        """What Python puts in sys.path[0]."""
        if self.program[0] == "-c":
            return ""
        if self.program[0] == "-m":
            return self.cwd
        return os.path.dirname(os.path.realpath(os.path.join(self.cwd, self.program[0])))


def conditions(env: dict[str, str]) -> tuple[object, ...]:
    """What a fork takes from its server. A server can serve only callers for which this is the same."""
    variables = []
    for name, value in sorted(env.items()):
        if name.startswith(_READ_AT_START) and not name.startswith(_READ_LATER):
            variables.append((name, value))
    limits = [resource.getrlimit(limit) for limit in _LIMITS]
    return (*variables, *limits, *sorted(os.sched_getaffinity(0)), os.getsid(0), os.geteuid())
