"""The environment that this process started with, to tell a child's own variables from its parent's.

`import devsafe` imports this, before a child of multiprocessing runs its function. If the first import comes later,
what the child has set by then counts as inherited, which can cause a refusal but never a wrong answer.
"""

import os

variables = dict(os.environ)


def _remember() -> None:
    global variables
    variables = dict(os.environ)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remember)
