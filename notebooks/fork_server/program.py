"""Does in a fork what Python does when it starts, and runs the program."""

import builtins
import io
import multiprocessing
import os
import runpy
import signal
import site
import sys
import tempfile
import warnings
from importlib.machinery import SourceFileLoader
from types import ModuleType

from fork_server import preloaded
from fork_server.launch import Launch


def set_signals(launch: Launch) -> None:
    pythons_own = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGPIPE: signal.SIG_IGN,
        signal.SIGXFSZ: signal.SIG_IGN,
    }
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if number in launch.ignored_signals:
            signal.signal(number, signal.SIG_IGN)
        else:
            signal.signal(number, pythons_own.get(number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_SETMASK, launch.blocked_signals)


def run(launch: Launch) -> None:
    """When this returns or raises, the interpreter shuts down as it does after any program."""
    os.chdir(launch.cwd)
    os.umask(launch.umask)
    os.environ.clear()
    os.environ.update(launch.env)
    _open_streams(unbuffered="-u" in launch.flags or bool(launch.env.get("PYTHONUNBUFFERED")))
    _forget_the_server()
    preloaded.reseed()
    preloaded.hide_torch()

    main = ModuleType("__main__")
    main.__builtins__ = builtins
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.orig_argv = launch.command
    sys.warnoptions[:] = launch.warning_options()
    warnings._processoptions(sys.warnoptions)
    sys.dont_write_bytecode |= "-B" in launch.flags
    sys.path[:] = dict.fromkeys([*launch.python_path(), *sys.path])
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    if "-P" not in launch.flags:
        sys.path.insert(0, launch.first_path())
    _execute(launch.program, main)


def _open_streams(unbuffered: bool) -> None:
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        if name == "stdin":
            file = io.BufferedReader(io.FileIO(number, "r", closefd=False))
        elif unbuffered:
            file = io.FileIO(number, "w", closefd=False)
        else:
            file = io.BufferedWriter(io.FileIO(number, "w", closefd=False))
        by_line = not unbuffered and (name == "stderr" or file.isatty())
        stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, write_through=unbuffered)
        stream.mode = old.mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _forget_the_server() -> None:
    """What the standard library noted when the server imported it."""
    tempfile.tempdir = None
    sys.path_importer_cache.clear()
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()
    multiprocessing.current_process().authkey = os.urandom(32)


def _execute(program: list[str], main: ModuleType) -> None:
    if program[0] == "-m":
        sys.argv = ["-m", *program[2:]]
        runpy._run_module_as_main(program[1])
    elif program[0] == "-c":
        sys.argv = ["-c", *program[2:]]
        exec(compile(program[1], "<string>", "exec"), vars(main))
    else:
        sys.argv = list(program)
        main.__file__ = os.path.join(os.getcwd(), program[0])
        main.__loader__ = SourceFileLoader("__main__", main.__file__)
        source = main.__loader__.get_data(main.__file__)
        exec(compile(source, main.__file__, "exec"), vars(main))
