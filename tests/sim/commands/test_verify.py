"""`devsafe doctor --verify` on each simulated backend and platform, and on machines that contradict it."""

import json
import sys

import pytest

from tests.processes import ROOT, run, run_script

HANDLES = "processes_share_memory_by_handle"
SHARE = "share_reaches_another_process"


# A check's process is a child of multiprocessing's "forkserver", and so has to import torch for each program that
# it starts. One that is spawned gets them from notebooks/fork_server. On MPS few checks start any, so there the
# command runs as it is.
SPAWNING = """
import multiprocessing, sys
from devsafe._tools.cli import main

spawn = multiprocessing.get_context("spawn")
multiprocessing.get_context = lambda method: spawn
sys.exit(main())
"""


def verify(folder, machine, *topics, status=0):
    devsafe = ["-c", SPAWNING] if "mps" not in machine else ["-m", "devsafe"]
    command = ["-m", "devsafe", "sim", *machine.split(), "--", sys.executable, *devsafe, "doctor"]
    options = [f"--only={topic}" for topic in topics]
    out = run(*command, "--verify", *options, cwd=folder, status=status).stdout
    return out, json.loads((folder / "devsafe-verify.json").read_text())


def first_row(record, check):
    return next(row for row in record["rows"] if row["check"] == check)


# tests/device/simulator/test_conformance.py runs every check on cuda, and a platform changes only these topics.
@pytest.mark.parametrize(
    ("machine", "topics", "own_check", "remark", "transport"),
    [
        ("--backend npu", (), "ascend_visibility_masks", "", "host"),
        ("--backend mps", (), "pickling_between_processes_raises", "", "host"),
        ("--no-peer-access", ("ipc", "library"), "a_handle_carries_the_senders_index", "fails", "ipc"),
        ("--platform wsl2", ("ipc", "library"), "a_handle_gives_zeros_on_windows", "", "host"),
        ("--platform container", ("ipc", "library"), HANDLES, "the import is refused", "host"),
    ],
)
def test_each_simulated_machine_agrees(tmp_path, machine, topics, own_check, remark, transport):
    out, record = verify(tmp_path, machine, *topics)
    assert {row["outcome"] for row in record["rows"]} == {"agrees", "not tried"} and ", 0 differ" in out
    own = first_row(record, own_check)
    assert own["outcome"] == "agrees" and remark in own.get("detail", "")
    assert first_row(record, SHARE)["detail"] == f"by {transport}"
    assert record["machine"]["simulated"] and record["machine"]["accelerator"] == "simulated"
    stored = json.loads((ROOT / "data" / "hardware" / "race.json").read_text())
    assert list(record) == list(stored) and set(stored["machine"]) <= set(record["machine"])


def test_a_card_whose_copies_are_never_late_differs(tmp_path):
    out, record = verify(tmp_path, "--backend mps --late 0", "copies", status=1)
    row = first_row(record, "a_download_lands_at_a_wait_on_its_device")
    assert (row["outcome"], row["detail"]) == (
        "differs",
        "landed before the wait: found True, expected False",
    )
    assert "DIFFERS    A non-blocking download is unfinished" in out and row["detail"] in out


def test_a_crash_or_an_error_costs_only_its_own_case(tmp_path):
    source = """
        import getpass, json, os, platform
        from devsafe._tools.verify import runner
        from devsafe._tools.verify.checks import Check
        from devsafe._tools.verify.rig import Rig

        def body(rig, case):
            if case == "dies":
                os._exit(7)
            if case == "raises":
                raise OSError(f"{getpass.getuser()} on {platform.node()} cannot open '{__file__}'")
            return str(os.getpid())

        if __name__ == "__main__":
            check = Check("topic", "body", "", body, ("first", "dies", "raises", "last"), None, None, 0)
            print(json.dumps(list(runner.try_check(check, Rig.find()))))
    """
    first, dies, raises, last = json.loads(run_script(tmp_path, source).stdout)
    assert [row["outcome"] for row in (first, dies, raises, last)] == [
        "agrees",
        "differs",
        "differs",
        "agrees",
    ]
    assert dies["detail"] == "the process ended with status 7" and first["detail"] != last["detail"]
    assert raises["detail"] == "OSError: <name> on <name> cannot open '<path>'"
