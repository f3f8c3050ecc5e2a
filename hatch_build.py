"""Puts the commit that a wheel was built from into it, for the record that `devsafe doctor --verify` writes."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NameTheCommit(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install asks git when it runs.
        if version == "editable" or not Path(self.root, ".git").exists():
            return
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            commit = subprocess.check_output(command, cwd=self.root)
        except (OSError, subprocess.CalledProcessError):
            return
        self._scratch = tempfile.TemporaryDirectory()  # It lasts as long as this hook.
        path = Path(self._scratch.name, "commit")
        path.write_bytes(commit)
        build_data["force_include"][str(path)] = "devsafe/_data/commit"
