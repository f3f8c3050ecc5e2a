"""Compiling the simulator, and the cache that holds it."""

import subprocess

import pytest

from devsafe.sim.build import library
from tests.processes import run, start

BUILD = ("-m", "devsafe.sim.build")
SOUND = 'extern "C" int answer() { return 42; }'
UNLOADABLE = 'extern "C" int too_new(); extern "C" int answer() { return too_new(); }'
ASK = "import ctypes; from devsafe.sim.build import library; print(ctypes.CDLL(library()).answer())"


@pytest.fixture
def compiling(tmp_path):
    """The real sources take half a minute. This gives the `env` in which `source` is compiled in their place."""

    def compiling(source, pause=0):
        (tmp_path / "source.cpp").write_text(source)
        compiler = tmp_path / "compiler"
        compiler.write_text(
            '#!/bin/sh\necho >> "$0.log"\nwhile [ "$1" != -o ]; do shift; done\n'
            f': > "$2"; sleep {pause}; c++ -shared -fPIC -o "$2" "$(dirname "$0")/source.cpp"'
        )
        compiler.chmod(0o755)
        return {"XDG_CACHE_HOME": str(tmp_path), "CXX": str(compiler)}

    return compiling


def cached(folder):
    return [file for file in (folder / "devsafe").iterdir() if file.suffix != ".lock"]


def test_a_missing_compiler_is_named(tmp_path):
    done = run(*BUILD, env={"XDG_CACHE_HOME": str(tmp_path), "PATH": "", "CXX": ""}, status=1)
    assert "needs a C++ compiler" in done.stderr and "apt install g++" in done.stderr


def test_racing_processes_compile_once(tmp_path, compiling):
    env = compiling(SOUND, pause=2)
    racers = [start("-c", ASK, env=env, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [racer.communicate()[0] for racer in racers] == ["42\n"] * 2
    assert (tmp_path / "compiler.log").read_text() == "\n"


def test_the_compiler_is_needed_only_once(compiling):
    env = compiling(SOUND)
    run(*BUILD, env=env)
    assert run("-c", ASK, env={**env, "PATH": "", "CXX": ""}).stdout == "42\n"


def test_a_library_that_cannot_be_loaded_is_reported_and_not_kept(tmp_path, compiling):
    message = run(*BUILD, env=compiling(UNLOADABLE), status=1).stderr
    assert f"{tmp_path}/compiler compiled the simulator, but this process cannot load it" in message
    assert "too_new" in message and "CXX=" in message
    assert cached(tmp_path) == []
    assert run("-c", ASK, env=compiling(SOUND)).stdout == "42\n"


def test_a_library_that_only_another_environment_can_load_is_replaced(tmp_path, compiling):
    runtime = tmp_path / "runtime.so"
    (tmp_path / "runtime.cpp").write_text('extern "C" int too_new() { return 7; }')
    subprocess.run(["c++", "-shared", "-fPIC", "-o", runtime, tmp_path / "runtime.cpp"], check=True)
    newer = {**compiling(UNLOADABLE), "LD_PRELOAD": str(runtime)}
    assert run("-c", ASK, env=newer, fresh=True).stdout == "7\n"
    assert run("-c", ASK, env=compiling(SOUND)).stdout == "42\n"
    assert len(cached(tmp_path)) == 1


def test_the_library_has_its_own_copy_of_what_only_a_new_cpp_runtime_defines():
    symbols = subprocess.run(["nm", library()], capture_output=True, text=True, check=True).stdout
    assert " t __cxa_call_terminate\n" in symbols
