"""The entrances: `devsafe check` and `pytest --devsafe-check`."""

import json
import sys
import textwrap

import pytest

from tests.processes import run, run_script
from tests.sanitizer.checking import check, where

BACKEND = """
    import torch

    device = torch.accelerator.current_accelerator()
    backend = torch.get_device_module(device)

    def download():
        return torch.ones(2, device=device).to("cpu", non_blocking=True)

    def by_event():
        event = backend.Event()
        event.record()
        event.synchronize()

    for wait in backend.synchronize, torch.accelerator.synchronize, by_event:
        host = download()
        wait()
        assert host.sum() == 2
    with torch.inference_mode():
        print(download())
    download().sum(), "known"
    raise SystemExit(3)
"""


@pytest.mark.parametrize("backend", ["npu", "mps"])
def test_a_finding_on_another_backend_gives_status_1(tmp_path, backend):
    options = f"--backend {backend} --devices 1 --ignore unwaited-read:script.py:21"
    report = check(tmp_path, BACKEND, options, command_status=3)
    assert [where(finding)[0] for finding in report["findings"]] == ["print(download())"]
    assert f"non-blocking copy from {backend}:0" in report["text"]
    assert "1 finding (1 silenced)" in report["text"]
    assert "on the simulator, as its options were given" in report["text"]


def test_without_a_finding_the_status_and_the_output_are_the_commands(tmp_path):
    program = "import torch; print(torch.ones(2, device='cuda').sum().item()); raise SystemExit(3)"
    command = ["--json", tmp_path / "report.json", "--", sys.executable, "-c", program]
    done = run("-m", "devsafe", "check", *command, status=3, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert done.stdout == "2.0\n"
    assert "devsafe check: running on the" in done.stderr and "no findings" in done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == []


def test_a_command_that_never_imports_torch_is_not_called_clean(tmp_path):
    text = check(tmp_path, "pass", status=0, fresh=True)["text"]
    assert "nothing was checked" in text and "no findings" not in text


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("--ignore=races", "Cannot ignore 'races'"), ("--json=no/such.json", "Cannot write")],
)
def test_a_bad_option_stops_the_command_from_starting(tmp_path, option, complaint):
    done = run(
        "-m", "devsafe", "check", option, "--", sys.executable, "-c", "print(1)", status=2, cwd=tmp_path
    )
    assert complaint in done.stderr and not done.stdout


def test_a_race_is_reported_though_the_copy_finished_in_time(tmp_path):
    program = """
        import devsafe, torch
        devsafe.sim.install(late=0.0)
        with devsafe.sanitizer.sanitize(raises=False) as report:
            assert torch.full((2,), 7, device="cuda").to("cpu", non_blocking=True).tolist() == [7, 7]
        print(*report.rules)
    """
    assert run_script(tmp_path, program).stdout == "unwaited-read\n"


THIRD_PARTIES = """
    import torch
    from tensordict import TensorDict
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).cuda()
    ids = torch.randint(50, (2, 8)).cuda()
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    with torch.inference_mode():
        print(model.generate(ids, max_new_tokens=3, do_sample=True, top_k=5, pad_token_id=0))

    TensorDict(x=torch.ones(2, device="cuda:0")).to("cpu")["x"].sum()
    batch = TensorDict(x=torch.ones(2, device="cuda:1")).to("cpu")
    batch["x"].sum()
"""


def test_transformers_is_clean_and_tensordict_waits_on_the_wrong_card(tmp_path):
    (finding,) = check(tmp_path, THIRD_PARTIES)["findings"]
    read, copy, wait = finding["sites"]
    assert read["code"] == 'batch["x"].sum()' and copy["code"].startswith("batch = TensorDict")
    assert copy["inside"].startswith("tensordict/") and "cuda:0" in wait["role"]


TESTS = """
    import pytest, torch

    def download():
        return torch.ones(2, device="cuda").to("cpu", non_blocking=True)

    download().tolist()

    @pytest.fixture
    def racy():
        download().mean()

    @pytest.mark.parametrize("again", [False, True])
    def test_race(again):
        download().sum()

    def test_fixture(racy):
        pass

    def test_clean():
        host = download()
        torch.cuda.synchronize()
        assert host.sum() == 2
"""


def test_a_finding_fails_the_test_that_caused_it(tmp_path):
    (tmp_path / "test_user.py").write_text(textwrap.dedent(TESTS))
    output = run("-m", "pytest", "--devsafe-sim=cuda:1", "--devsafe-check", status=1, cwd=tmp_path).stdout
    assert "2 failed, 1 passed, 1 error" in output
    assert "read: test_user.py:15" in output and "ERROR test_user.py::test_fixture" in output
    assert "read: test_user.py:7" in output.partition("outside any test")[2]
