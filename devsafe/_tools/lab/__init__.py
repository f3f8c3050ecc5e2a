"""Runs a notebook's code in other processes: the `%%devsafe` magic, and the parts that it is made of.

A process has one simulated machine and one release of each package, so a kernel cannot try several itself.
"""

from devsafe._tools.lab._cells import cell_file, shorten_paths
from devsafe._tools.lab._program import Program, ProgramError, Stopped
from devsafe._tools.lab._releases import ReleaseError, release_folder

__all__ = [
    "Program",
    "ProgramError",
    "ReleaseError",
    "Stopped",
    "cell_file",
    "release_folder",
    "shorten_paths",
]
