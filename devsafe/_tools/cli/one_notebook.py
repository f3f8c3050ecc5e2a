"""Executes one notebook with papermill. `devsafe run-all` starts this in a process that it can end."""

import json
import os
import sys
import tempfile

import papermill
from traitlets.config import Config


def main(source: str, target: str, parameters: str) -> str | None:
    # A socket file, so that the kernel opens no port.
    path = os.path.join(tempfile.gettempdir(), f"kernel{os.getpid()}")
    sockets = Config(KernelManager={"transport": "ipc", "ip": path})
    options = {"kernel_name": "python3", "cwd": os.path.dirname(target), "progress_bar": False}
    try:
        papermill.execute_notebook(source, target, json.loads(parameters), config=sockets, **options)
    except papermill.PapermillExecutionError as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
