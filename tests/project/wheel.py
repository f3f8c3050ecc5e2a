"""Builds the wheel, installs it into a new environment outside the checkout, and uses it there.

The environment borrows this one's third-party packages, and runs one notebook. With --full it installs its own
and runs them all; --git installs from the checkout's git URL.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.processes import ROOT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--git", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, env = (
            Path(scratch),
            {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        )
        python, devsafe = folder / "env/bin/python", folder / "env/bin/devsafe"

        def run(*command):
            return subprocess.run(
                command, cwd=folder, env=env, check=True, text=True, stdout=subprocess.PIPE
            ).stdout

        run(sys.executable, "-m", "venv", "env")
        if args.git:
            # An older pip refuses a URL that names no host.
            source = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
        else:
            run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
            source = next(folder.glob("devsafe-*.whl")).as_uri()
        options = ["-c", ROOT / "constraints.txt"] if args.full else ["--no-deps"]
        run(python, "-m", "pip", "install", "--quiet", *options, f"devsafe[notebooks] @ {source}")
        site = next(folder.glob("env/lib/*/site-packages"))
        if not args.full:
            (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

        assert run(python, "-c", "import devsafe; print(devsafe.__file__)").startswith(str(site))
        assert (site / "devsafe/py.typed").exists()
        where = (
            "import sys; sys.path += sys.argv[1:]; from casebook import folders; print(folders.examples())"
        )
        assert run(python, "-c", where, site / "devsafe/_notebooks") == f"{site / 'devsafe/_examples'}\n"
        assert len(list(site.glob("devsafe/_notebooks/*.ipynb"))) == len(list(ROOT.glob("notebooks/*.ipynb")))
        program = "import torch; print(torch.ones(2, device='cuda:2').sum())"
        assert (
            run(devsafe, "sim", "--devices", "3", "--", python, "-c", program)
            == "tensor(2., device='cuda:2')\n"
        )
        assert json.loads(run(devsafe, "doctor", "--json"))
        record = json.loads(run(devsafe, "doctor", "--verify", "--only", "library", "--json"))
        assert record["commit"] or not (ROOT / ".git").exists()
        print(run(devsafe, "run-all", "out", *([] if args.full else ["--only", "00"])))
        assert (folder / "out/00_start_here.ipynb").exists()
    print("The installed package works outside the checkout.")


if __name__ == "__main__":
    main()
