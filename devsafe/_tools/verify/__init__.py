"""Tries the simulator's claims and the library's main paths on whatever accelerator is there.

`devsafe doctor --verify` and tests/device/simulator/test_conformance.py run the same checks, which are in `topics`.
"""
