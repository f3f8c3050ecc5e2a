import json
import sys

from tests.processes import run


def doctor(machine, *options, env, status=0):
    command = ["-m", "devsafe", "sim", *machine.split(), "--", sys.executable, "-m", "devsafe", "doctor"]
    return run(*command, *options, env=env, status=status).stdout


def test_a_healthy_rank():
    env = {"CUDA_VISIBLE_DEVICES": "3,1", "LOCAL_RANK": "1"}
    report = json.loads(doctor("--devices 4 --memory 2GiB", "--json", env=env))
    cards = report["hardware"]["cards"]
    assert [(card["device"], card["bytes"]) for card in cards] == [("cuda:0", 2**31), ("cuda:1", 2**31)]
    assert len({card["id"] for card in cards} - {None}) == 2
    assert report["device"]["device"] == "cuda:1" and "LOCAL_RANK=1" in report["device"]["reason"]
    assert (report["ipc"]["device"], report["ipc"]["works"], report["ipc"]["remedy"]) == (
        "cuda:1",
        True,
        None,
    )


def test_broken_ipc_and_a_rank_without_a_card():
    out = doctor("--devices 2 --platform wsl2", env={"LOCAL_RANK": "2"}, status=1)
    assert "Error: " in out and "2 cuda device(s)" in out and "LOCAL_RANK=2" in out
    assert "Does not work on cuda:0: exporting a handle damaged" in out and "Do not pickle" in out
    assert "  cuda:1  " in out
