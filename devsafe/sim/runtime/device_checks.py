"""Which operators refuse a scalar on the host, read from the operator list that ships with torch."""

import re
from pathlib import Path

import torch

_LIST = Path(torch.__file__).parent.parent / "torchgen/packaged/ATen/native/native_functions.yaml"


def checked_operators() -> list[str]:
    """CUDA kernels check the device of every argument, unless their entry says `device_check: NoCheck`."""
    entries = _LIST.read_text().split("\n- func: ")[1:]
    unchecked = re.compile(r"^  device_check: NoCheck", re.MULTILINE)
    return [f"aten::{entry.partition('(')[0]}" for entry in entries if not unchecked.search(entry)]
