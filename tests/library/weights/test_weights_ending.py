"""The last version, the name and the memory, when a publisher or subscriber ends in an awkward way."""

import collections
import itertools
import os
import signal
import threading
import time

import pytest
import torch

from devsafe import DevsafeError, PeerGoneError, SharedMemoryError, WeightPublisher, WeightSubscriber, share
from tests.library.weights.peers import (
    CONTEXT,
    Counted,
    child,
    held,
    is_emptied,
    posix,
    receive,
    slots,
    start,
    step,
)
from tests.library.weights.test_weights_lifetime import interrupted
from tests.library.weights.tmpfs import linux, run_in_tmpfs

pytestmark = pytest.mark.usefixtures("shm_folder")


def run_ahead(pipe):
    model = Counted()
    publisher = WeightPublisher(model, name="policy")
    for count in iter(pipe.recv, None):
        for _ in range(count):
            step(publisher, model)
        pipe.send(model.step)
    if pipe.recv() == "closed":
        publisher.close()


@pytest.mark.parametrize("end", ["closed", "collected", "killed", "killed and replaced"])
def test_the_last_version_reaches_every_kind_of_subscriber(end, shm_folder):
    """The first two pin a slot each, so the last version is in one that nobody has opened."""
    models = [Counted() for _ in range(4)]
    with child(run_ahead) as (process, pipe):
        kinds = [{"copy": False}, {"keep": True}, {}]
        subscribers = [
            WeightSubscriber("policy", m, timeout=60, **kind) for m, kind in zip(models, kinds, strict=False)
        ]
        subscribers.append(WeightSubscriber("policy", lambda pairs: models[3].load_state_dict(dict(pairs))))
        for subscriber in subscribers[:2]:
            pipe.send(1)
            assert receive(pipe) == subscriber.pull()
        pipe.send(2)
        assert receive(pipe) == 4
        if not end.startswith("killed"):
            pipe.send(None)
            pipe.send(end)
            process.join()
            assert is_emptied(shm_folder)
    if end == "killed and replaced":
        WeightPublisher(Counted(), name="policy").close()
    for subscriber, model in zip(subscribers, models, strict=True):
        assert subscriber.pull() == held(model) == 4
        with pytest.raises(PeerGoneError, match="keeps version 4"):
            subscriber.pull()
    for subscriber in subscribers[:3]:
        subscriber.verify()
    assert is_emptied(shm_folder)


def test_verify_works_after_a_newer_last_version():
    model = Counted()
    with WeightPublisher(model) as publisher:
        subscriber = WeightSubscriber(publisher.name, Counted())
        step(publisher, model)
        subscriber.pull()
        step(publisher, model)
    subscriber.verify()
    assert subscriber.pull() == 2


@pytest.mark.parametrize("call", ["pull", "verify", "publish"])
def test_closing_from_another_thread_gives_only_the_closed_error(call):
    errors = collections.Counter()

    def repeat(end):
        try:
            while True:
                getattr(end, call)()
        except Exception as error:
            errors[type(error), str(error).endswith("is closed.")] += 1

    for _ in range(40):
        with WeightPublisher({"w": torch.ones(2)}) as publisher:
            subscriber = WeightSubscriber(publisher.name, {"w": torch.ones(2)})
            assert publisher.publish() == subscriber.pull()
            end = publisher if call == "publish" else subscriber
            thread = threading.Thread(target=repeat, args=(end,))
            thread.start()
            time.sleep(0.001)
            end.close()
            thread.join()
    assert errors == {(DevsafeError, True): 40}


def test_closing_from_inside_a_call_as_a_signal_handler_does(shm_folder):
    ends = []

    def source():
        yield "a", torch.ones(2)
        for end in ends:
            end.close()
        yield "b", torch.ones(2)

    publisher, found = WeightPublisher(source), {}
    subscriber = WeightSubscriber(publisher.name, lambda pairs: (subscriber.close(), found.update(pairs)))
    ends.append(publisher)
    assert publisher.publish() == 1 and is_emptied(shm_folder)
    assert subscriber.pull() == 1 and found["b"].eq(1).all()
    with pytest.raises(DevsafeError, match="is closed"):
        subscriber.pull()


def test_a_call_from_inside_a_call_is_refused():
    with WeightPublisher(Counted()) as publisher:
        subscriber = WeightSubscriber(publisher.name, lambda pairs: subscriber.pull())
        publisher.publish()
        with pytest.raises(DevsafeError, match="from inside one of its own calls"):
            subscriber.pull()


@pytest.mark.skipif(os.name == "nt", reason="it counts files, which Windows removes late")
def test_ctrl_c_at_any_line_of_adding_or_retiring_a_slot_strands_no_copy(shm_folder, monkeypatch):
    monkeypatch.setattr("devsafe._weights._writer._IDLE_VERSIONS", 0)
    source, target, line = {"w": torch.zeros(2)}, {"w": torch.zeros(2)}, 1
    with WeightPublisher(source) as publisher:

        def crowd_and_calm():
            for _ in range(5):
                source["w"] += 1
                publisher.publish()
                if len(slots(shm_folder)) > 2:
                    holders.clear()

        while True:
            publisher.publish()
            holders = [WeightSubscriber(publisher.name, target, keep=True)]
            holders[0].pull()
            if not interrupted(crowd_and_calm, line):
                break
            holders.clear()
            for _ in range(4):
                publisher.publish()
            assert len(slots(shm_folder)) == 2, line
            line += 1
    assert line > 500


def test_ctrl_c_at_any_line_of_close_keeps_the_last_version():
    for line in itertools.count(1):
        publisher = WeightPublisher({"w": torch.ones(1)})
        keeping, plain = (
            WeightSubscriber(publisher.name, {"w": torch.ones(1)}, keep=k) for k in (True, False)
        )
        assert publisher.publish() == keeping.pull()
        publisher.publish(), publisher.publish()
        was_reached = interrupted(publisher.close, line)
        publisher.close()
        assert plain.pull() == 3, line
        if not was_reached:
            break
    assert line > 100


def test_a_share_leaves_a_killed_publishers_last_version_alone():
    with child(run_ahead) as (_, pipe):
        subscriber = WeightSubscriber("policy", Counted(), keep=True, timeout=60)
        pipe.send(1)
        assert receive(pipe) == subscriber.pull()
        pipe.send(2)
        receive(pipe)
    start(share_by_host).join()
    assert subscriber.pull() == 3


def share_by_host():
    share(torch.ones(1), transport="host")


NO_ROOM_AT_THE_END = """
import os, shutil, pytest, torch
from devsafe import PeerGoneError, SharedMemoryError, WeightPublisher, WeightSubscriber

weights = lambda: {"w": torch.zeros(18 * 2**20, dtype=torch.uint8)}
with WeightPublisher(weights()) as publisher:
    holders = [WeightSubscriber(publisher.name, weights(), keep=True) for _ in range(2)]
    for holder in holders:
        assert publisher.publish() == holder.pull()
    publisher.publish()
assert shutil.disk_usage(os.environ["DEVSAFE_SHM_DIR"]).free > 2**23
with pytest.raises(SharedMemoryError, match="no room to keep its last version, 3"):
    holders[0].pull()
"""


@linux
def test_a_last_version_that_finds_no_room_is_an_error_and_not_a_clean_end():
    run_in_tmpfs(NO_ROOM_AT_THE_END)


def race(pipe, barrier):
    won = []
    for number in range(150):
        barrier.wait()
        try:
            publisher = WeightPublisher({"w": torch.ones(1)}, name=f"name {number}")
        except DevsafeError:
            publisher = None
        won.append(publisher is not None)
        barrier.wait()
        del publisher
    pipe.send(won)


def test_one_of_three_wins_each_race_for_a_name():
    barrier = CONTEXT.Barrier(3)
    with child(race, barrier) as one, child(race, barrier) as two, child(race, barrier) as three:
        results = [receive(pipe) for _, pipe in (one, two, three)]
    assert set(map(sum, zip(*results, strict=True))) == {1}


def fork_while_busy(pipe, inside):
    source, target, entered, go = Counted(), Counted(), threading.Event(), threading.Event()
    publisher = WeightPublisher(source)
    if inside:
        step(publisher, source)
        set_extra_state = target.set_extra_state
        target.set_extra_state = lambda state: (entered.set(), go.wait(), set_extra_state(state))
    subscriber = WeightSubscriber(publisher.name, target)
    threading.Thread(target=subscriber.pull, args=(None,), daemon=True).start()
    entered.wait(60 if inside else 0.2)
    if os.fork() == 0:
        signal.alarm(60)
        go.set()
        publisher.close()
        pipe.send((subscriber.pull(timeout=None), held(target)))
        subscriber.close()
        os._exit(0)
    if not inside:
        step(publisher, source)
    os.wait()


@posix
@pytest.mark.parametrize("inside", [False, True], ids=["waiting", "writing"])
def test_a_child_forked_during_another_threads_pull_can_pull(inside):
    with child(fork_while_busy, inside) as (_, pipe):
        assert receive(pipe) == (1, 1)


RESTARTS = """
import os, shutil, signal, time, torch, multiprocessing
from devsafe import PeerGoneError, WeightPublisher, WeightSubscriber

COPY = 20 * 2**20
weights = lambda: {"w": torch.zeros(COPY, dtype=torch.uint8)}
copies = lambda: round(shutil.disk_usage(os.environ["DEVSAFE_SHM_DIR"]).used / COPY)
fork = multiprocessing.get_context("fork")

for options in {}, {"keep": True}, {"copy": False}:
    with WeightPublisher(weights(), name="policy") as publisher:
        idle = WeightSubscriber("policy", weights(), **options)
        assert publisher.publish() == idle.pull()
        if not options:
            publisher.publish()
    assert copies() == 1
    WeightPublisher(weights(), name="policy").close()
    del idle
    assert copies() == 0

with WeightPublisher(weights(), name="policy") as publisher:
    publisher.publish()
    worker = fork.Process(target=time.sleep, args=(60,), daemon=True)
    worker.start()
    time.sleep(0.5)
assert copies() == 0, "a forked worker holds the parent's slots"

def lead():
    publisher = WeightPublisher(weights(), name="policy")
    publisher.publish(), publisher.publish()
    time.sleep(60)

trainer = fork.Process(target=lead)
trainer.start()
idle = WeightSubscriber("policy", weights(), timeout=60)
assert idle.pull(60, at_least=2) == 2
trainer.kill(), trainer.join()
with WeightPublisher(weights(), name="another"):
    assert copies() == 3
"""


@linux
def test_an_ended_publisher_leaves_room_for_its_successor():
    run_in_tmpfs(RESTARTS)


READ_ONLY = """
import pytest, torch, devsafe

assert devsafe.share(torch.ones(10_000)).transport == "copy"
for attempt in lambda: devsafe.share(1, transport="host"), lambda: devsafe.WeightPublisher({"w": torch.ones(1)}):
    with pytest.raises(devsafe.SharedMemoryError, match="Read-only.*Set DEVSAFE_SHM_DIR"):
        attempt()
"""


@linux
def test_a_read_only_folder():
    run_in_tmpfs(READ_ONLY, read_only=True)


def out_of_descriptors(pipe):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    publisher, subscribers = WeightPublisher({"w": torch.ones(1)}), []
    publisher.publish()
    try:
        while True:
            subscribers.append(WeightSubscriber(publisher.name, {"w": torch.ones(1)}, keep=True))
            subscribers[-1].pull()
    except Exception as error:
        subscribers.clear()
        pipe.send(error)


@posix
def test_running_out_of_descriptors_names_the_remedy():
    with child(out_of_descriptors) as (_, pipe):
        error = receive(pipe)
    assert isinstance(error, SharedMemoryError) and "ulimit -n" in str(error)
