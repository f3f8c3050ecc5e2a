"""Who lags, restarts, and `devsafe status`."""

import contextlib
import json
import os
import threading
import time

import pytest
import torch

from devsafe import DevsafeError, PeerGoneError, WeightMismatchError, WeightPublisher, WeightSubscriber
from tests.library.weights.peers import Counted, child, fill, held, is_emptied, posix, receive, step, until
from tests.library.weights.test_weights_lifetime import ask, follow, lead
from tests.processes import run

pytestmark = pytest.mark.usefixtures("shm_folder")


def holdings(publisher):
    return {(subscriber.pid, subscriber.version) for subscriber in publisher.subscribers}


def test_the_publisher_sees_each_living_subscriber_and_can_wait_for_them():
    model, target = Counted(), Counted()
    with WeightPublisher(model) as publisher:
        assert (publisher.version, publisher.subscribers, publisher.wait_for(0)) == (0, [], True)
        subscriber = WeightSubscriber(publisher.name, target)
        with child(follow, publisher.name) as (process, pipe):
            step(publisher, model)
            ask(pipe)
            started = time.monotonic()
            step(publisher, model)
            assert (publisher.version, subscriber.latest, subscriber.version, held(target)) == (2, 2, 0, 0)
            assert holdings(publisher) == {(os.getpid(), 0), (process.pid, 1)}
            assert publisher.wait_for(-1, timeout=0) and not publisher.wait_for(1, timeout=0.05)
            subscriber.pull()
            assert publisher.wait_for(1, timeout=0) and not publisher.wait_for(2, timeout=0)
            seconds = {one.pid: one.seconds for one in publisher.subscribers}
            assert seconds[os.getpid()] < time.monotonic() - started and seconds[process.pid] > 0.05
            threading.Timer(0.05, process.kill).start()
            assert publisher.wait_for(2, timeout=60)
        assert holdings(publisher) == {(os.getpid(), 2)}
        subscriber.close()
        assert publisher.subscribers == []
    assert publisher.version == 2


def test_a_wait_holds_up_no_publish_and_is_ended_by_closing():
    publisher = WeightPublisher(Counted())
    subscriber = WeightSubscriber(publisher.name, Counted())
    threading.Timer(0.05, lambda: (publisher.publish(), publisher.close())).start()
    with pytest.raises(DevsafeError, match="is closed"):
        publisher.wait_for(1)
    assert subscriber.pull() == 1


def test_a_subscriber_whose_pull_has_failed_holds_no_version():
    loads = iter([list, next])
    with WeightPublisher(Counted()) as publisher:
        subscriber = WeightSubscriber(publisher.name, lambda pairs: next(loads)(pairs))
        assert publisher.publish() == subscriber.pull()
        publisher.publish()
        with pytest.raises(DevsafeError, match="returned before"):
            subscriber.pull()
        assert holdings(publisher) == {(os.getpid(), 0)} and subscriber.run_id is None


def pull_in_a_fork(pipe, name):
    subscriber = WeightSubscriber(name, Counted())
    if os.fork() == 0:
        pipe.send((os.getpid(), subscriber.pull()))
    pipe.poll(60)
    os._exit(0)


@posix
def test_a_forked_child_that_pulls_is_listed_by_itself():
    with WeightPublisher(Counted()) as publisher:
        publisher.publish()
        with child(pull_in_a_fork, publisher.name) as (parent, pipe):
            forked = receive(pipe)
            assert holdings(publisher) == {(parent.pid, 0), forked}


@pytest.mark.parametrize(
    ("ending", "is_closed"),
    [(None, True), (SystemExit(0), True), (SystemExit(1), False), (MemoryError(), False), ("dropped", False)],
)
def test_only_a_trainer_that_has_finished_counts_as_closed(ending, is_closed):
    publisher = WeightPublisher(Counted())
    plain, follower = (WeightSubscriber(publisher.name, Counted(), follow=f) for f in (False, True))
    if ending == "dropped":
        del publisher
    else:
        with contextlib.suppress(SystemExit, MemoryError), publisher:
            if ending:
                raise ending
    with pytest.raises(PeerGoneError) as caught:
        plain.pull()
    assert caught.value.closed is is_closed
    with pytest.raises(PeerGoneError) if is_closed else contextlib.nullcontext():
        assert follower.pull(timeout=0.1) is None


@pytest.mark.parametrize("options", [{}, {"keep": True}, {"copy": False}])
@pytest.mark.parametrize("at_least", [None, 2, 9])
def test_a_follower_takes_a_restarted_trainers_older_version(options, at_least, shm_folder):
    source, target = Counted(), Counted()
    with child(lead, "policy") as (_, pipe):
        receive(pipe), ask(pipe), ask(pipe)
        follower = WeightSubscriber("policy", target, follow=True, **options)
        assert follower.run_id is None and follower.pull() == 3
        first_run = follower.run_id
    assert follower.pull(timeout=0.1, at_least=at_least) is None
    with WeightPublisher(source, name="policy") as publisher:
        assert follower.pull(at_least=at_least) is None and holdings(publisher) == {(os.getpid(), 0)}
        assert (follower.version, follower.run_id, follower.latest, held(target)) == (3, first_run, 0, 3)
        fill(source, 20)
        threading.Timer(0.05, publisher.publish, [2]).start()
        assert follower.pull(timeout=None, at_least=at_least) == 2 and held(target) == 20
        assert follower.run_id == publisher.run_id != first_run and publisher.wait_for(2, timeout=0)
        follower.verify()
    with pytest.raises(PeerGoneError, match="has closed"):
        follower.pull(timeout=None)
    assert is_emptied(shm_folder)


def test_a_follower_refuses_a_successor_that_does_not_fit_and_takes_the_next():
    publisher = WeightPublisher({"w": torch.ones(2)}, name="policy")
    follower = WeightSubscriber("policy", target := {"w": torch.zeros(2)}, follow=True)
    assert publisher.publish() == follower.pull()
    del publisher
    with WeightPublisher({"w": torch.zeros(3)}, name="policy") as publisher:
        publisher.publish(5)
        assert follower.latest == 5
        with pytest.raises(WeightMismatchError):
            follower.pull()
        until(lambda: not publisher.subscribers)
    assert (follower.version, target["w"].tolist()) == (1, [1, 1])
    with WeightPublisher({"w": torch.full((2,), 7.0)}, name="policy") as publisher:
        assert publisher.publish() == follower.pull() and target["w"].tolist() == [7, 7]


def test_closing_ends_a_followers_wait_for_a_restart():
    publisher = WeightPublisher(Counted())
    follower = WeightSubscriber(publisher.name, Counted(), follow=True)
    del publisher
    threading.Timer(0.1, follower.close).start()
    with pytest.raises(DevsafeError, match="is closed"):
        follower.pull(timeout=None)


def test_status_shows_publishers_and_lag_and_disturbs_nothing(shm_folder):
    assert "No publisher" in run("-m", "devsafe", "status").stdout
    name = "policy\n\x1b[2J {0}"
    with (
        WeightPublisher({"w": torch.ones(8)}, name=name) as publisher,
        WeightPublisher(Counted(), name="idle"),
    ):
        subscriber = WeightSubscriber(name, {"w": torch.ones(8)})
        assert publisher.publish() == subscriber.pull()
        publisher.publish(4)
        with child(lead, "killed") as (_, pipe):
            receive(pipe)
        files = {file: file.read_bytes() for file in shm_folder.iterdir()}
        report = json.loads(run("-m", "devsafe", "status", "--json").stdout)
        text = run("-m", "devsafe", "status").stdout
        assert {file: file.read_bytes() for file in shm_folder.iterdir()} == files
    idle, busy = report["publishers"]
    assert (report["format"], idle["version"], idle["age_seconds"], idle["subscribers"]) == (1, 0, None, [])
    assert (busy["name"], busy["run_id"], busy["version"], busy["bytes"]) == (name, publisher.run_id, 4, 32)
    assert 0 < busy["age_seconds"] < time.time() - busy["published_at"] < 300 and busy["publish_seconds"] > 0
    assert [(one["pid"], one["version"], one["lag"]) for one in busy["subscribers"]] == [(os.getpid(), 1, 3)]
    assert f"pid {os.getpid()}: version 1, 3 behind" in text and repr(name) in text and "\x1b" not in text
