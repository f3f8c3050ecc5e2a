"""One line under a running cell that says what it is waiting for. It is gone when the wait is over."""

import sys
from typing import Any


class StatusLine:
    """handle: the display to update, once there is one. text: what it shows."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.text = ""

    def show(self, text: str) -> None:
        # Only a kernel can take an output back. Other processes are spared the import of IPython.
        ipython = sys.modules.get("IPython")
        if ipython is None or not hasattr(ipython.get_ipython(), "kernel") or text == self.text:
            return
        from IPython.display import display

        self.text = text
        if self.handle is None:
            self.handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self.handle.update({"text/plain": text}, raw=True)

    def clear(self) -> None:
        if self.handle is not None:
            self.handle.update({}, raw=True)
