"""Device errors that torch raises: which become findings, and at which lines."""

import contextlib
import io
import logging
import threading
import traceback
import unittest

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from devsafe.sanitizer import sanitize


def on_card(*shape):
    return torch.ones(*shape, device="cuda")


def restore_a_generator(faulty):
    state = torch.get_rng_state().to("cuda" if faulty else "cpu")
    torch.set_rng_state(state)


def generator_of_the_card(faulty):
    torch.randn(4, generator=torch.Generator("cuda"), device="cpu" if faulty else "cuda")


def generator_of_the_host(faulty):
    torch.multinomial(on_card(4), 1, generator=torch.Generator("cpu" if faulty else "cuda"))


def to_numpy(faulty):
    torch.ones(2, device="cuda" if faulty else "cpu").numpy()


def missing_card(faulty):
    torch.cuda.set_device(torch.cuda.device_count() if faulty else 0)


def pinning(faulty):
    torch.ones(2, device="cuda" if faulty else "cpu").pin_memory()


def lengths_on_the_card(faulty):
    pack_padded_sequence(on_card(2, 1, 1), torch.tensor([2], device="cuda" if faulty else "cpu"))


def recurrent_layer(faulty):
    torch.nn.LSTM(2, 2).cuda()(torch.ones(1, 2, device="cpu" if faulty else "cuda"))


def too_large(faulty):
    torch.empty(2**40 if faulty else 4, device="cuda")


PROGRAMS = [
    restore_a_generator,
    generator_of_the_card,
    generator_of_the_host,
    to_numpy,
    missing_card,
    pinning,
    lengths_on_the_card,
    recurrent_layer,
    too_large,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_error_is_named_once_at_its_line(program):
    with sanitize():
        program(False)
    with pytest.raises((RuntimeError, TypeError)), sanitize(raises=False) as report:
        program(True)
    (finding,) = report.findings
    assert (finding.rule, finding.count) == (
        "mixed-devices" if program is recurrent_layer else "device-error",
        1,
    )
    last_line = max(line for *_, line in program.__code__.co_lines() if line)
    assert (finding.sites[0].file, finding.sites[0].line) == (__file__, last_line)


def test_the_line_that_put_the_tensor_on_the_card_is_named():
    with sanitize(raises=False) as report, contextlib.suppress(TypeError):
        restore_a_generator(True)
    assert report.findings[0].sites[1].code.startswith("state = ")


def in_a_thread():
    thread = threading.Thread(target=too_large, args=(True,))
    thread.start()
    thread.join()


def caught(then):
    def program():
        try:
            too_large(True)
        except torch.OutOfMemoryError:
            then()

    return program


def log():
    logger = logging.Logger("test")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    logger.exception("The step has failed")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("program", "count"),
    [
        (caught(lambda: too_large(False)), 0),
        (caught(traceback.format_exc), 1),
        (caught(log), 1),
        (in_a_thread, 1),
    ],
    ids=["retried", "formatted", "logged", "thread"],
)
def test_an_error_that_programs_probe_with_counts_only_when_it_is_shown(program, count):
    with sanitize(raises=False) as report:
        program()
    assert [finding.sites[0].code[:12] for finding in report.findings] == ["torch.empty("] * count


def wrong_shapes():
    on_card(2) + on_card(3)


def wrong_dtypes():
    on_card(2, 2) @ on_card(2, 2).double()


def state_of_the_wrong_dtype():
    torch.set_rng_state(torch.get_rng_state().float())


def look_alike():
    raise RuntimeError("CUDA out of memory")


@pytest.mark.parametrize("program", [wrong_shapes, wrong_dtypes, state_of_the_wrong_dtype, look_alike])
def test_other_errors_are_no_findings(program):
    with pytest.raises((RuntimeError, TypeError)), sanitize(raises=False) as report:
        program()
    assert report.findings == []


@pytest.mark.parametrize(
    "raises", [pytest.raises, unittest.TestCase().assertRaises], ids=["pytest", "unittest"]
)
def test_an_error_that_a_test_asserts_is_no_finding(raises):
    with sanitize() as report:
        with raises(RuntimeError):
            on_card(2) + torch.ones(2)
        with raises(RuntimeError):
            generator_of_the_card(True)
    assert report.findings == []
    with contextlib.suppress(RuntimeError), sanitize() as report, raises(KeyError):
        on_card(2) + torch.ones(2)
    assert report.rules == {"mixed-devices"}


def test_a_race_inside_an_assertion_is_still_a_finding():
    with contextlib.suppress(RuntimeError), sanitize() as report, pytest.raises(RuntimeError):
        on_card(2).to("cpu", non_blocking=True) + torch.ones(3).sum()
        wrong_shapes()
    assert report.rules == {"unwaited-read"}
