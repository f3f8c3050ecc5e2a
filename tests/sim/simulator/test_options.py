"""What `--context`, `--late` and `--seed` change."""

from tests.processes import run_script


def test_a_context_takes_memory_until_its_process_ends(tmp_path):
    program = """
        import subprocess, sys, pytest, torch, devsafe.sim

        MiB = 2**20
        stray = "import torch; torch.cuda.synchronize(); torch.cuda.set_device(1); print(flush=True); input()"
        child = subprocess.Popen([sys.executable, "-c", stray], stdin=-1, stdout=-1)
        child.stdout.readline()
        assert [(card.contexts, card.bytes) for card in devsafe.sim.stats()] == [(1, 4 * MiB)] * 2

        assert torch.cuda.mem_get_info(0) == (2 * MiB, 10 * MiB)
        assert torch.cuda.memory_allocated(0) == 0
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(3 * MiB, dtype=torch.uint8, device="cuda:0")
        third = subprocess.run([sys.executable, "-c", stray], capture_output=True, text=True, input="")
        assert "GPU 0 has no room for a context" in third.stderr

        child.communicate(b"\\n")
        assert [card.bytes for card in devsafe.sim.stats()] == [4 * MiB, 0]
        torch.empty(3 * MiB, dtype=torch.uint8, device="cuda:0")
    """
    run_script(tmp_path, program, sim="--memory 10MiB --context 4MiB")


RACES = """
    import torch

    side, seen = torch.cuda.Stream(), ""
    for _ in range(40):
        written = torch.zeros(8, device="cuda")
        torch.cuda.synchronize()
        written.add_(1)
        with torch.cuda.stream(side):
            read = written.clone()
        torch.cuda.synchronize()
        seen += str(int(read[0]))
    print(seen)
"""


def test_the_seed_picks_which_races_are_lost(tmp_path):
    def outcomes(options):
        return run_script(tmp_path, RACES, sim=options).stdout.strip()

    assert outcomes("") == "0" * 40
    assert outcomes("--late 0") == "1" * 40
    mixed = outcomes("--late 0.5 --seed 1")
    assert set(mixed) == {"0", "1"}
    assert outcomes("--late 0.5 --seed 1") == mixed != outcomes("--late 0.5 --seed 2")
