"""A real Jupyter kernel, driven as JupyterLab drives it."""

import contextlib
import sys
import tempfile
from dataclasses import dataclass

import psutil
from jupyter_client import KernelManager

from tests.processes import ROOT, environment


@dataclass
class Outcome:
    text: str = ""  # what the cell printed and displayed, in order
    error: str | None = None  # the exception's name
    traceback: str = ""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, source, stop_at=None):
        """Run a cell. Press Stop as soon as its output contains `stop_at`."""
        outcome = Outcome()

        def note(message):
            nonlocal stop_at
            content = message["content"]
            outcome.text += content.get("text", "")
            if "text/plain" in content.get("data", {}):
                outcome.text += content["data"]["text/plain"] + "\n"
            if message["msg_type"] == "error":
                outcome.error, outcome.traceback = content["ename"], "\n".join(content["traceback"])
            if stop_at and stop_at in outcome.text:
                stop_at = None
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(source, output_hook=note, stop_on_error=False, timeout=300)
        outcome.error = reply["content"].get("ename")
        return outcome

    def passes(self, source):
        outcome = self.run(source)
        assert outcome.error is None, outcome.text + outcome.traceback
        return outcome.text


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def kernel(cwd, sim=None):
    """`sim` holds the options of a `devsafe sim` to start the kernel under."""
    # Socket files, so that it opens no port. Their names must fit in 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        if sim is not None:
            manager.kernel_spec.argv = [sys.executable, "-m", "devsafe", "sim", *sim.split(), "--"]
            manager.kernel_spec.argv += [
                sys.executable,
                "-m",
                "ipykernel_launcher",
                "-f",
                "{connection_file}",
            ]
        manager.start_kernel(cwd=cwd, env=environment(PYTHONPATH=str(ROOT / "notebooks"), IPYTHONDIR=sockets))
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(timeout=120)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
