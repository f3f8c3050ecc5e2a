"""A real Jupyter kernel, driven as JupyterLab drives it."""

import contextlib
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
from jupyter_client import KernelManager

import fork_server
from tests.processes import ROOT, environment
from tests.receivers import eventually


@dataclass
class Outcome:
    text: str = ""  # what the cell printed and displayed, in order
    error: str | None = None  # the exception's name
    traceback: str = ""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, source, stop_at=None):
        """Run a cell. Press Stop as soon as its output contains `stop_at`, or a file of that path exists."""
        outcome = Outcome()
        if isinstance(stop_at, Path):
            threading.Thread(target=self._stop_at_file, args=[stop_at]).start()
            stop_at = None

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
        for page in reply["content"].get("payload", []):  # what `?` shows
            outcome.text += page["data"]["text/plain"]
        return outcome

    def _stop_at_file(self, path):
        eventually(path.exists, 120)
        self.manager.interrupt_kernel()

    def descendants(self):
        """The command lines of all that the kernel has started, as one text."""
        words = []
        for process in psutil.Process(self.manager.provisioner.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                words += process.cmdline()
        return " ".join(words)

    def stops_quietly(self, source, stop_at):
        """Press Stop, and require one line in place of a traceback."""
        outcome = self.run(source, stop_at)
        assert outcome.error == "Stopped" and "\n" not in outcome.traceback, outcome
        assert "Traceback" not in outcome.text, outcome.text
        return outcome.text

    @contextlib.contextmanager
    def variables(self, **variables):
        self.passes(f"import os; before = dict(os.environ); os.environ.update({variables})")
        try:
            yield
        finally:
            self.passes("os.environ.clear(); os.environ.update(before)")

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
def kernel(cwd, sim=None, *, fresh=False, **variables):
    """`sim` holds the options of a `devsafe sim` to start the kernel under.

    Unless it is `fresh`, the kernel and all that it starts are forks of one process that has imported torch.
    """
    # Socket files, so that it opens no port. Their names must fit in 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        if sim is not None:
            command = [sys.executable, "-m", "devsafe", "sim", *sim.split(), "--", *command]
        manager.kernel_spec.argv = command
        # The cells' programs can be forks of the kernel's server only if they have the kernel's PYTHON variables.
        ours = {"PYTHONPATH": str(ROOT / "notebooks"), "IPYTHONDIR": sockets, "PYTHONUNBUFFERED": "1"}
        env = environment(**ours | variables)
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        with contextlib.nullcontext() if fresh else fork_server.serving():
            manager.start_kernel(cwd=cwd, env=env)
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(timeout=120)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
