"""What `move` costs on the bus, and that it waits on backends with other names."""

import pytest

from tests.processes import run_script


@pytest.mark.parametrize("backend", ["cuda", "npu", "mps"])
def test_a_ragged_batch_takes_one_copy_and_one_wait_per_card(tmp_path, backend):
    """verl#3222 on every backend. The last card is never the current one, where there are two."""
    source = f"""
        import pickle, torch, devsafe, devsafe.sim

        def cost(action):
            before = devsafe.sim.stats()
            result = action()
            pairs = zip(before, devsafe.sim.stats())
            return result, [(new.copies - old.copies, new.waits - old.waits) for old, new in pairs]

        def values(batch):
            return {{key: torch.cat(rows).tolist() for key, rows in batch.items()}}

        cards = [f"{backend}:{{index}}" for index in range(len(devsafe.sim.stats()))]
        idle = [(0, 0)] * (len(cards) - 1)
        dtypes = [torch.int64, torch.bool, *[torch.float32] * 5]
        batch = {{
            key: [torch.full((1 + row % 9,), key + row).to(dtype) for row in range(512)]
            for key, dtype in enumerate(dtypes)
        }}
        for mover in (devsafe.move, lambda *arguments: devsafe.move_async(*arguments).wait()):
            on_card, spent = cost(lambda: mover(batch, cards[-1]))
            # On MPS any host tensor may be an unfinished download, which takes a wait to rule out.
            assert spent == [*idle, (1, 2 if "{backend}" == "mps" else 1)], spent
            _, spent = cost(lambda: mover(on_card, cards[-1]))
            assert spent == [*idle, (0, 0)], spent
            back, spent = cost(lambda: mover(on_card, "cpu"))
            assert spent == [*idle, (1, 1)], spent
            assert values(pickle.loads(pickle.dumps(back))) == values(batch)
        assert all(card.peak_bytes == 0 for card in devsafe.sim.stats()[:-1])

        spread = [[torch.full((3,), 5.0, device=card) for _ in range(9)] for card in cards]
        back, spent = cost(lambda: devsafe.move(spread, "cpu"))
        assert spent == [(1, 1)] * len(cards), spent
        assert all(x.tolist() == [5] * 3 for part in back for x in part)

        # The control: without a wait, the same copy is unfinished.
        x = torch.full((1000,), 123.0, device=cards[-1])
        late = x.to("cpu", non_blocking=True)
        assert late.tolist() != [123] * 1000
        devsafe.synchronize(x)
        assert late.tolist() == [123] * 1000
    """
    run_script(tmp_path, source, sim=f"--backend {backend} --devices {1 if backend == 'mps' else 2}")


def test_a_full_card_raises_torchs_own_error_and_keeps_nothing(tmp_path):
    source = """
        import gc, pytest, torch, devsafe

        batch = {"fits": torch.ones(2**20), "logits": torch.ones(2**22)}
        with pytest.raises(torch.OutOfMemoryError) as error:
            devsafe.move(batch, "cuda:0")
        assert error.value.__notes__ == ["Raised while moving logits to cuda:0."]
        del error
        gc.collect()
        assert torch.cuda.memory_allocated() == 0

        # A default snapshot needs no room beside its source.
        x = torch.ones(2**21, device="cuda")
        assert devsafe.share(x).open("cpu").eq(1).all()
        with pytest.raises(devsafe.DevsafeError, match='out of memory.*transport="host"'):
            devsafe.share(x, transport="ipc")
    """
    run_script(tmp_path, source, sim="--memory 14MiB")
