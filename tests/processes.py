"""Runs test programs in fresh interpreters: a process can have one simulated machine, once."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
# torchrun looks up host names even when it is given 127.0.0.1, so the resolver is told not to try.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def environment(**variables):
    paths = [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "notebooks")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def run(*command, env=None, status=0, timeout=300, cwd=None):
    """Run `python COMMAND...`, require the exit status, and return the finished process."""
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )
    assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_script(folder, source, *, sim=None, **options):
    """Run `source` as a file in `folder`. `sim` holds options of `devsafe sim`, such as "--backend npu"."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    launcher = [] if sim is None else ["-m", "devsafe", "sim", *sim.split(), "--", sys.executable]
    return run(*launcher, script, **options)
