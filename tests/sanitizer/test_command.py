"""The entrances: `devsafe check` and `pytest --devsafe-check`."""

import json
import sys
import textwrap

import pytest

from tests.processes import run, run_script
from tests.sanitizer.checking import check, where
from tests.stacks.running import TRITON, with_releases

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
    assert f"from {backend}:0" in report["text"]
    assert "1 finding (1 silenced)" in report["text"]
    assert "on the simulator, as its options were given" in report["text"]


def test_without_a_finding_the_status_and_the_output_are_the_commands(tmp_path):
    program = "import torch; print(torch.ones(2, device='cuda').sum().item()); raise SystemExit(3)"
    command = ["--json", tmp_path / "report.json", "--", sys.executable, "-c", program]
    done = run("-m", "devsafe", "check", *command, status=3, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert done.stdout == "2.0\n"
    assert "devsafe check: running on the" in done.stderr and "no findings" in done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == []


@pytest.mark.parametrize(("options", "status"), [("--devices 1", 5), ("--devices 1 --allow-empty", 0)])
def test_a_command_that_never_imports_torch_is_not_called_clean(tmp_path, options, status):
    text = check(tmp_path, "pass", options, status=status, fresh=True)["text"]
    assert "nothing was checked" in text and "no findings" not in text


@pytest.mark.parametrize(("command_status", "status"), [(0, 5), (3, 3)])
def test_a_command_that_uses_no_gpu_does_not_succeed(tmp_path, command_status, status):
    source = f"import torch; torch.ones(2).sum(); raise SystemExit({command_status})"
    assert "nothing to check" in check(tmp_path, source, status=status, command_status=command_status)["text"]


def test_selecting_a_gpu_counts_as_using_one(tmp_path):
    assert check(tmp_path, "import torch; torch.cuda.set_device(1)", status=0)["processes_on_cards"] == 1


def test_a_gpu_that_was_used_under_an_inner_check_or_install_counts(tmp_path):
    source = """
        import devsafe, torch
        devsafe.sim.install()
        with devsafe.sanitizer.sanitize():
            torch.ones(2, device="cuda")
    """
    assert check(tmp_path, source, status=0)["processes_on_cards"] == 1


TWO_FAULTS = """
    import torch
    model, host = torch.nn.Embedding(9, 2).cuda(), torch.arange(4).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        tokens = host.to("cuda", non_blocking=True)
    model(tokens).sum().to("cpu", non_blocking=True).item()
"""


@pytest.mark.parametrize(
    ("options", "command_status", "rules"),
    [("", 0, ["stream-race", "unwaited-read"]), ("--late 1", 1, ["stream-race"])],
)
def test_one_run_gives_every_finding_and_a_race_counts_if_its_loser_raises(
    tmp_path, options, command_status, rules
):
    report = check(tmp_path, TWO_FAULTS, f"--devices 1 {options}", command_status=command_status)
    assert [finding["rule"] for finding in report["findings"]] == rules


FRAMEWORKS = """
    import sys, torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    sys.path.append("packages")
    import outer

    dist.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
    torch.cuda.set_device(0)
    outer.step(fully_shard(torch.nn.Linear(4, 8).cuda(), mesh=init_device_mesh("cuda", (3,))))
"""


def test_a_finding_names_each_frameworks_line_and_following_its_advice_ends_it(tmp_path):
    (tmp_path / "packages/inner-1.dist-info").mkdir(parents=True)
    (tmp_path / "packages/inner.py").write_text("def to(model, **options):\n    model.to(**options)\n")
    outer = tmp_path / "packages/outer.py"
    outer.write_text(
        'import inner\n\ndef step(model):\n    inner.to(model, device="cpu", non_blocking=True)\n'
    )
    finding = check(tmp_path, FRAMEWORKS, cwd=tmp_path)["findings"][0]
    for site in finding["sites"]:
        assert site["calls"][:2] == ["outer.py:4", "inner.py:2"] and site["calls"][2].startswith("torch/")
        assert site["inside"] == "inner.py:2"
    assert "outer.py:4 with non_blocking=False" in finding["fix"] and "synchronize" not in finding["fix"]
    outer.write_text(outer.read_text().replace("True", "False"))
    check(tmp_path, FRAMEWORKS, cwd=tmp_path, status=0)


def test_each_call_of_a_package_names_its_own_line_and_tracing_still_works(tmp_path):
    (tmp_path / "packages/inner-1.dist-info").mkdir(parents=True)
    package = """
        def read(host, then=int):
            host.new_ones(1)
            then()
            return host.sum()

        def reader(host):
            while True:
                yield host.sum()
    """
    (tmp_path / "packages/inner.py").write_text(textwrap.dedent(package))
    source = """
        import sys, torch
        sys.path.append("packages")
        import inner
        host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
        reads = inner.reader(host)
        next(reads)
        next(reads)
        inner.read(host)
        inner.read(host, lambda: sys.settrace(lambda *event: None))
    """
    findings = check(tmp_path, source, cwd=tmp_path)["findings"]
    assert [finding["sites"][0]["line"] for finding in findings] == [7, 8, 9, 10]


def test_a_triton_launch_is_checked_or_else_listed(tmp_path):
    source = """
        import torch, triton, triton.language as tl
        from torch.utils._python_dispatch import _disable_current_modes
        from devsafe.sanitizer import sanitize

        @triton.jit
        def fill(target):
            tl.store(target + tl.arange(0, 4), 1.0)

        x = torch.zeros(4, device="cuda")
        with sanitize(raises=False) as seen:
            fill[(1,)](x)
            with torch.cuda.stream(torch.cuda.Stream()):
                x.sum()
        assert seen.rules == {"stream-race"} and not seen.unseen, seen
        with sanitize() as unseen, _disable_current_modes():  # On a GPU, a launch is no operator either.
            fill[(1,)](x)
        print(unseen)
    """
    output = run_script(tmp_path, source, sim="--devices 1", env=with_releases(TRITON), fresh=True).stdout
    assert "could not check" in output and "the Triton kernel fill: " in output and "script.py:17" in output


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--ignore=races", "Cannot ignore 'races'"),
        ("--json=no/such.json", "Cannot write"),
        ("--sarif=.", "Give --sarif"),
        ("--write-baseline=no/such.json", "Give --write-baseline"),
        ("--baseline=none.json", "--write-baseline none.json"),
    ],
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
