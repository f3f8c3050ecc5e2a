"""Runs test programs in processes of their own: a process can have one simulated machine, once.

On Linux they come from notebooks/fork_server, and so do the Python programs that they start.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
# torchrun looks up host names even when it is given 127.0.0.1, so the resolver is told not to try.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}


def torchrun(count):
    """Python's arguments for launching `count` ranks. The environment needs LOOPBACK."""
    rendezvous = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={count}", *rendezvous]


TORCHRUN = torchrun(2)

# For multiprocessing. The children share nothing with the test's process, and have these imports done.
CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
PRELOADED = ["torch", "pytest", "devsafe._sharing._share", "devsafe._weights._publisher"]
CONTEXT.set_forkserver_preload(PRELOADED)


def environment(**variables):
    paths = [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "notebooks")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def start(*command, env=None, fresh=False, **options):
    """Start `python COMMAND...` and return its Popen. `fresh` asks for a real launch, not a fork."""
    # Imported here, since programs that want only this module's constants may lack notebooks/ on their path.
    from fork_server import serving

    with contextlib.nullcontext() if fresh else serving():
        return subprocess.Popen(
            [sys.executable, *map(str, command)], env=environment(**(env or {})), **options
        )


def run(*command, env=None, status=0, timeout=300, cwd=None, fresh=False):
    """Run `python COMMAND...`, require the exit status, and return the finished process."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start(*command, env=env, fresh=fresh, cwd=cwd, start_new_session=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            _end(process)
            raise
    assert process.returncode == status, f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def _end(process):
    """End a process and all that it started. A launcher gets the chance to end its ranks first."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_script(folder, source, *, sim=None, env=None, **options):
    """Run `source` as a file in `folder`. `sim` holds options of `devsafe sim`, such as "--backend npu"."""
    with _machine(sim, env or {}) as env:
        return run(_write(folder, source), env=env, **options)


def run_ranks(folder, source, count, sim=None, *, env=None, **options):
    """Run `source` as `count` ranks under torchrun, on loopback. A rank that fails ends the others.

    The ranks share one standard output. The script calls `init_process_group` itself.
    """
    with _machine(sim, {**LOOPBACK, **(env or {})}) as env:
        return run(*torchrun(count), _write(folder, source), env=env, **options)


def _write(folder, source):
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    return script


@contextlib.contextmanager
def _machine(options, variables):
    """Hold a simulated machine as `devsafe sim` does, without its process. Gives the `env` that joins it."""
    if options is None:
        yield variables
        return
    from devsafe._tools.cli import sim

    parser, env = argparse.ArgumentParser(), environment(**variables)
    sim.add_arguments(parser)
    parser.set_defaults(parser=parser)
    with sim.simulated(parser.parse_args([*options.split(), "python"]), env):
        yield env
