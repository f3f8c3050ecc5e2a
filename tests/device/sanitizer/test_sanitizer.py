"""Each rule on ordering and devices: a program that breaks it, and a near miss."""

import contextlib
import copy
import inspect
import io
import pickle
import re
import threading
import time

import pytest
import safetensors.torch
import torch

from devsafe.sanitizer import SanitizerError, sanitize


def rules(program, *args):
    with sanitize(raises=False) as report:
        program(*args)
        for card in range(torch.cuda.device_count()):
            torch.cuda.synchronize(card)
    return report.rules


def download(device="cuda"):
    return torch.ones(4, 4, device=device).to("cpu", non_blocking=True)


def line():
    return inspect.currentframe().f_back.f_lineno


def lines(finding):
    assert {site.file for site in finding.sites} == {inspect.currentframe().f_back.f_code.co_filename}
    return [site.line for site in finding.sites]


READS = {
    "operator": lambda host: host + 1,
    "list argument": lambda host: torch.cat([host, host]),
    "keyword argument": lambda host: torch.add(torch.ones(4), other=host),
    "item": lambda host: host[0, 0].item(),
    "view": lambda host: host.t()[1:].sum(),
    "numpy": lambda host: host.numpy(),
    "__array__": lambda host: host.__array__(),
    "dlpack": lambda host: host.__dlpack__(),
    "tolist": lambda host: host.tolist(),
    "str": str,
    "format": lambda host: f"{host[0, 0]:.2f}",
    "pickle": pickle.dumps,
    "torch.save": lambda host: torch.save({"host": host}, io.BytesIO()),
    "safetensors": lambda host: safetensors.torch.save({"host": host}),
    "deepcopy": copy.deepcopy,
    "constructor": lambda host: torch.tensor([host[0, 0], host[0, 1]]),
    "share_memory_": lambda host: host.share_memory_(),
    "host copy": lambda host: torch.empty(4, 4).copy_(host),
    "cast": lambda host: host.double(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_way_of_reading_needs_the_wait(read, mode):
    def program(wait):
        with mode():
            host = download()
            if wait:
                torch.cuda.synchronize()
            read(host)

    assert rules(program, False) == {"unwaited-read"}
    assert rules(program, True) == set()


def poll(thing):
    while not thing.query():
        pass


def recorded(event):
    event.record()
    return event


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def through_another_stream(_):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    side.synchronize()


WAITS = {
    "device": lambda x: torch.cuda.synchronize(x.device),
    "accelerator": lambda x: torch.accelerator.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "generic stream": lambda x: torch.accelerator.current_stream().synchronize(),
    "event": lambda x: recorded(torch.cuda.Event()).synchronize(),
    "generic event": lambda x: recorded(torch.Event()).synchronize(),
    "record_event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "generic record_event": lambda x: torch.accelerator.current_stream().record_event().synchronize(),
    "event query": lambda x: poll(recorded(torch.cuda.Event())),
    "stream query": lambda x: poll(torch.cuda.current_stream()),
    "another stream": through_another_stream,
    "another thread": lambda x: in_thread(x.cpu),
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "print": repr,
    "blocking download": lambda x: x.cpu(),
    "pageable download": lambda x: torch.empty(3).copy_(x, non_blocking=True),
    "blocking upload": lambda x: torch.ones(3).cuda(),
    "constructor": lambda x: torch.tensor([1.0], device="cuda"),
    "nonzero": torch.nonzero,
    "where": torch.where,
    "unique": torch.unique,
    "equal": lambda x: torch.equal(x, x + 1),
    "mask": lambda x: x[x > 0],
    "eigh": lambda x: torch.linalg.eigh(x.diag()),
    "svd": lambda x: torch.linalg.svdvals(x.diag()),
    "normal, which checks its deviations": lambda x: torch.normal(x, x),
    "host probabilities": lambda x: x.bernoulli_(torch.ones(3)),
    "host index": lambda x: x[torch.tensor([0, 1])],
}
NOT_WAITS = {
    "operator": lambda x: x + torch.tensor(1.0),
    "random": lambda x: torch.normal(x.bernoulli_(x).bernoulli_(), 1.0),
    "device index": lambda x: x[x.long()],
    "masked fill": lambda x: x.__setitem__(x > 0, 2.0),
    "device copy": lambda x: x.clone().copy_(x),
    "empty copy": lambda x: x[:0].cpu(),
    "non-blocking upload": lambda x: torch.ones(3).to("cuda", non_blocking=True),
    "another stream": lambda x: torch.cuda.Stream().synchronize(),
    "unrecorded event": lambda x: torch.cuda.Event().synchronize(),
    "stream waits": lambda x: torch.cuda.current_stream().wait_event(recorded(torch.cuda.Event())),
}


def read_after(wait, mode=torch.enable_grad):
    with mode():
        x = torch.ones(3, device="cuda")
        host = download()
        wait(x)
        host.sum()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_these_wait(wait, mode):
    assert rules(read_after, wait, mode) == set()


@pytest.mark.parametrize("wait", NOT_WAITS.values(), ids=NOT_WAITS)
def test_these_do_not_wait(wait):
    assert rules(read_after, wait) == {"unwaited-read"}


def test_looking_at_the_shape_or_taking_views_is_no_read():
    def program():
        host = download()
        assert host.is_pinned() and host.t()[1:].shape == (3, 4) and host.data_ptr()
        torch.zeros_like(host), host.new_ones(2), host.detach().contiguous().view(-1).split(2)

    assert rules(program) == set()


def test_time_is_no_wait():
    with sanitize(raises=False) as report:
        host = download()
        time.sleep(0.1)
        host.sum()
    assert report.rules == {"unwaited-read"}


def test_a_finding_names_the_read_the_copy_and_the_wait_that_missed():
    with sanitize(raises=False) as report:
        start, too_early = line(), recorded(torch.cuda.Event())
        host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
        too_early.synchronize()
        for _ in range(3):
            host.sum()
    (finding,) = report.findings
    assert lines(finding) == [start + 4, start + 1, start + 2]
    assert (finding.count, finding.sites[0].code) == (3, "host.sum()")
    assert 'devsafe.synchronize("cuda:0")' in finding.fix


def test_a_wait_on_the_wrong_card(two_cards):
    with sanitize(raises=False) as report:
        host = download("cuda:1")
        torch.cuda.synchronize()
        host.sum()
        torch.cuda.synchronize(1)
        host.mean()
    (finding,) = report.findings
    assert finding.sites[0].code == "host.sum()"
    assert finding.sites[2].role == "this wait covers only cuda:0"


def test_only_the_bytes_under_way_count():
    def program(rows):
        host = torch.zeros(4, 4).pin_memory()
        host[:2].copy_(torch.ones(2, 4, device="cuda"), non_blocking=True)
        host[rows].sum()

    assert rules(program, slice(1, 3)) == {"unwaited-read"}
    assert rules(program, slice(2, 4)) == set()


def test_a_round_trip_on_one_stream_needs_no_wait():
    def program(stream):
        host = download()
        with torch.cuda.stream(stream):
            host.to("cuda", non_blocking=True)

    assert rules(program, None) == set()
    assert rules(program, torch.cuda.Stream()) == {"stream-race"}


OVERWRITES = {
    "fill_": lambda host, array: host.fill_(2),
    "view": lambda host, array: host[1:].copy_(torch.zeros(3)),
    "out": lambda host, array: torch.arange(4.0, out=host),
    "new array": lambda host, array: host.numpy().fill(2),
    "old array": lambda host, array: array.fill(2),
}


@pytest.mark.parametrize("name", OVERWRITES)
def test_overwriting_the_source_of_an_upload(name):
    def program(pinned, wait):
        host = torch.ones(4, pin_memory=pinned)
        array = host.numpy() if name == "old array" else None
        host.to("cuda", non_blocking=True)
        host.sum()
        if wait:
            torch.cuda.synchronize()
        OVERWRITES[name](host, array)

    assert rules(program, True, False) == {"early-overwrite"}
    assert rules(program, True, True) == set()
    assert rules(program, False, False) == set()


@pytest.mark.parametrize("new_stream", [lambda: torch.cuda.Stream(), torch.Stream], ids=["cuda", "generic"])
@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (lambda side, main: None, {"stream-race"}),
        (lambda side, main: main.wait_stream(side), {"stream-race"}),
        (lambda side, main: side.wait_stream(main), set()),
        (lambda side, main: side.wait_event(main.record_event()), set()),
        (lambda side, main: main.record_event().wait(side), set()),
        (lambda side, main: main.synchronize(), set()),
    ],
)
def test_using_a_tensor_on_another_stream(new_stream, order, expected):
    def program():
        side, x = new_stream(), torch.ones(4, device="cuda")
        order(side, torch.accelerator.current_stream())
        with side:
            x * 2

    assert rules(program) == expected


def test_streams_may_share_reads_and_write_apart():
    def program(column):
        side, x = torch.cuda.Stream(), torch.ones(4, 3, device="cuda")
        torch.cuda.synchronize()
        x[:, 0].add_(x[:, 2])
        with torch.cuda.stream(side):
            x[:, column].add_(x[:, 2])

    assert rules(program, 1) == set()
    assert rules(program, 0) == {"stream-race"}


def test_a_copy_between_cards_orders_both_current_streams(two_cards):
    def program():
        there = torch.zeros(4, device="cuda:1").copy_(torch.ones(4, device="cuda:0")) + 1
        host = there.to("cuda:0").to("cpu", non_blocking=True)
        torch.cuda.synchronize(0)
        assert host.sum() == 8

    assert rules(program) == set()


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        (lambda x, side: None, {"early-free"}),
        (lambda x, side: x.record_stream(side), set()),
        (lambda x, side: torch.cuda.current_stream().wait_stream(side), set()),
    ],
)
def test_freeing_a_tensor_that_another_stream_uses(guard, expected):
    with sanitize(raises=False) as report:
        side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            used, _ = line(), x * 2
        guard(x, side)
        del x
        torch.zeros(4, device="cuda")
    assert report.rules == expected
    assert all(lines(finding) == [used + 2, used, used + 3] for finding in report.findings)


def test_autograd_orders_its_own_streams():
    def program():
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        weight = torch.ones(4, device="cuda", requires_grad=True)
        first = weight * 2
        side.wait_stream(main)
        with torch.cuda.stream(side):
            second = first.sin()
        main.wait_stream(side)
        second.square().sum().backward()
        assert weight.grad.norm().item() > 0

    assert rules(program) == set()


def test_threads_and_backward_hooks_are_watched():
    norms = []

    def in_backward():
        leaf = torch.ones(2, device="cuda", requires_grad=True)
        leaf.register_hook(lambda grad: norms.append(grad.to("cpu", non_blocking=True).norm()))
        leaf.sum().backward()

    assert rules(in_thread, lambda: download().sum()) == {"unwaited-read"}
    assert rules(in_backward) == {"unwaited-read"}


def test_mixed_devices_name_the_line_that_made_the_stray_tensor():
    with pytest.raises(RuntimeError, match="same device") as caught, sanitize() as report:
        start, samples = line(), [torch.tensor([0.5, 0.25]) for _ in range(2)]
        old = torch.cat(samples)
        torch.zeros(4, device="cuda") - old
    (finding,) = report.findings
    assert (finding.rule, lines(finding)) == ("mixed-devices", [start + 2, start + 1, start])
    assert re.search(r"sub .*cpu .*float32 \(4,\).*cuda:0", caught.value.__notes__[0])


def test_mixed_gpus_name_where_each_side_arrived(two_cards):
    with sanitize(raises=False) as report, pytest.raises(RuntimeError):
        made, first = line(), torch.ones(2, device="cuda:1")
        second = torch.ones(2, device="cuda:0")
        first * 2 + second
    assert lines(report.findings[0]) == [made + 2, made, made + 1]


def test_what_torch_allows_or_refuses_for_another_reason_is_not_mixed():
    def program():
        x = torch.ones(2, 2, device="cuda")
        (x * torch.tensor(2.0))[torch.tensor([0])].copy_(torch.ones(2))
        with pytest.raises(RuntimeError):
            x.copy_(torch.ones(3))

    assert rules(program) == set()


def test_a_rank_allocating_on_another_card(two_cards, monkeypatch, tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(4)}, file := tmp_path / "model.safetensors")
    saved = pickle.dumps(torch.ones(4, device="cuda:0"))
    torch.cuda.set_device(1)
    assert rules(safetensors.torch.load_file, file, "cuda") == set()
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert rules(safetensors.torch.load_file, file, "cuda") == {"wrong-card"}
    assert rules(pickle.loads, saved) == {"wrong-card"}
    assert rules(safetensors.torch.load_file, file, "cuda:1") == set()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert rules(safetensors.torch.load_file, file, "cuda") == set()


def advice(program):
    with sanitize(raises=False) as report:
        program()
    torch.cuda.set_device(0)
    return report.findings[0].fix


def test_the_advice_on_a_wrong_gpu_is_never_what_the_program_has_done(two_cards, monkeypatch):
    def allocate(device="cuda"):
        torch.ones(2, device=device)

    monkeypatch.setenv("LOCAL_RANK", "1")
    torch.cuda.set_device(0)
    assert 'call set_device("cuda:1").' in advice(allocate)
    assert "set_device" not in advice(lambda: [torch.cuda.set_device(1), allocate("cuda:0")])
    assert "start of this thread" in advice(lambda: [torch.cuda.set_device(1), in_thread(allocate)])
    assert "selected GPU 0" in advice(lambda: [torch.cuda.set_device(0), allocate()])
    with sanitize():
        in_thread(lambda: [torch.cuda.set_device("cuda:1"), allocate()])


@pytest.mark.parametrize(
    ("early", "reversed_", "flaw"),
    [(False, False, None), (True, False, "earlier work"), (False, True, "holds back")],
)
def test_a_stream_race_names_both_streams_both_lines_and_the_wait_that_missed(early, reversed_, flaw):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with sanitize(raises=False) as report:
        if early:
            side.wait_stream(main)
        written, x = line(), torch.ones(4, device="cuda")
        if reversed_:
            main.wait_stream(side)
        with torch.cuda.stream(side):
            x * 2
    (finding,) = report.findings
    facts = rf"after \S+py:{written} .*before \S+py:{written + 4}\b.*stream {side.stream_id} .*default stream"
    assert re.search(facts, finding.fix)
    assert [flaw in site.role for site in finding.sites[2:]] == ([True] if flaw else [])


def test_copying_a_tensor_onto_itself_is_no_write():
    def program(view):
        x = torch.ones(2, 2, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            x.sum()
        x[0].copy_(view(x))

    assert rules(program, lambda x: x.detach()[0]) == set()
    assert rules(program, lambda x: x[1]) == {"stream-race"}


def test_a_read_that_raises_is_still_a_read():
    def program(read):
        host = torch.full((2,), 9, device="cuda").to("cpu", non_blocking=True)
        with contextlib.suppress(IndexError, RuntimeError):
            read(host)

    assert rules(program, lambda host: torch.ones(0)[host]) == {"unwaited-read"}
    assert rules(program, lambda host: host.view(3)) == set()


def test_work_that_cannot_be_checked_is_listed_with_its_line():
    with sanitize() as report:
        start, x = line(), torch.ones(2, device="cuda")
        x.__dlpack__()
        x.to_sparse() * 2
        x.cpu().to_sparse() * 2
    assert [site.line for site in report.unseen] == [start + 1, start + 2]
    assert "x.__dlpack__()" in str(report)


def test_a_finding_ends_the_block_in_an_error():
    with pytest.raises(SanitizerError, match=r"unwaited-read(.|\n)*download\(\).sum\(\)"), sanitize():
        download().sum()


def test_silenced_findings_are_counted_and_raise_nothing():
    with sanitize(ignore=f"unwaited-read:test_sanitizer.py:{line() + 1}") as report:
        download().sum()
        download().mean()  # devsafe: ignore[unwaited-read]
        torch.add(
            download(),
            1,
        )  # devsafe: ignore[unwaited-read]
    assert (report.findings, len(report.silenced)) == ([], 3)


def test_an_inner_block_keeps_its_findings_and_shares_its_waits():
    with sanitize():
        host = download()
        with sanitize(raises=False) as inner:
            host.sum()
            torch.cuda.synchronize()
        host.mean()
    assert inner.rules == {"unwaited-read"}
