"""The caching allocator on small cards. What a real one can confirm is in devsafe/_tools/verify/topics/memory.py."""

from tests.processes import run_script


def test_a_trainer_that_keeps_its_cache_starves_its_engine(tmp_path):
    program = """
        import multiprocessing, torch

        def allocate(mib):
            try:
                torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError as error:
                return str(error)

        if __name__ == "__main__":
            assert allocate(40) is None and torch.cuda.memory_allocated() == 0
            with multiprocessing.get_context("spawn").Pool(1) as engine:
                assert "Other processes hold 40.00 MiB" in engine.apply(allocate, [40])
                torch.cuda.empty_cache()
                assert engine.apply(allocate, [40]) is None
    """
    run_script(tmp_path, program, sim="--devices 1 --memory 64MiB")


def test_the_books_balance_and_a_process_never_starves_itself(tmp_path):
    program = """
        import torch, devsafe.sim
        from hypothesis import given, settings, strategies as st

        CAPACITY = 64 * 2**20
        streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
        sizes = st.sampled_from([512, 2**19, 2**20, 3 * 2**20, 11 * 2**20, 30 * 2**20])

        @settings(max_examples=60, deadline=None, derandomize=True, database=None)
        @given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(streams), sizes), max_size=25))
        def check(steps):
            live = {}
            for slot, stream, nbytes in steps:
                reserved = torch.cuda.memory_reserved()
                if live.pop(slot, None) is not None:
                    assert torch.cuda.memory_reserved() == reserved
                    continue
                fits = sum(map(len, live.values())) + nbytes <= CAPACITY
                try:
                    with torch.cuda.stream(stream):
                        live[slot] = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
                except torch.OutOfMemoryError:
                    pass
                assert (slot in live) == fits
                assert torch.cuda.memory_allocated() == sum(map(len, live.values()))
                assert torch.cuda.memory_allocated() <= torch.cuda.memory_reserved() == devsafe.sim.stats()[0].bytes
            live.clear()
            torch.cuda.empty_cache()
            assert torch.cuda.mem_get_info() == (CAPACITY, CAPACITY)

        check()

        for nbytes in range(2**19, 9 * 2**20, 2**14):  # as a key-value cache grows
            torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() <= 22 * 2**20
    """
    run_script(tmp_path, program, sim="--devices 1 --memory 64MiB")
