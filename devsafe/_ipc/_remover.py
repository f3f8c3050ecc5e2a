"""Run as a script, without torch: keeps trying to remove the files whose paths come on standard input.

That input ends with the parent, and this process ends a minute later at the most.
"""

import json
import os
import sys
import threading
import time


def _remove(path: str) -> None:
    deadline = time.monotonic() + 60
    while os.path.exists(path) and time.monotonic() < deadline:
        try:
            os.unlink(path)
        except OSError:
            time.sleep(0.05)
        if threading.main_thread().is_alive():
            deadline = time.monotonic() + 60


if __name__ == "__main__":
    for line in sys.stdin:
        threading.Thread(target=_remove, args=(json.loads(line),)).start()
