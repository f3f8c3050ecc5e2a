"""The program of an experiment's process. It reads a call from a file, and writes the result over it."""

import contextlib
import gc
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from casebook import pickling

# At the top, because a spawned worker imports this module too.
pickling.extend_to_multiprocessing()


def _sanitized(call: Callable[[], Any]) -> tuple[Any, Any]:
    from devsafe.sanitizer import SanitizerError, sanitize

    result = None
    with sanitize(raises=False) as report, contextlib.suppress(SanitizerError):
        result = call()
    return result, report


def main(message: Path) -> int:
    try:
        call, sanitized = pickle.loads(message.read_bytes())
        result = _sanitized(call) if sanitized else call()
        message.write_bytes(pickling.dumps(result))
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)  # from the cell's line on
        return 1
    gc.freeze()  # saves a second of collecting at exit
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
