"""Generators that can be read only once as sources, and subscribers that give iterators."""

import os
import threading
import weakref
from pathlib import Path

import pytest
import torch

from devsafe import (
    DevsafeError,
    PeerGoneError,
    WeightMismatchError,
    WeightPublisher,
    WeightSubscriber,
    fingerprint,
)
from tests.library.weights.peers import Counted, child, fill, held, is_emptied, receive, slots
from tests.library.weights.tmpfs import linux, run_in_tmpfs

pytestmark = pytest.mark.usefixtures("shm_folder")


def pairs(value, names="abc", seen=None):
    for name in names:
        if seen is not None:
            seen.append(name)
        yield name, torch.full((2000,), float(value))


def values(stream):
    return {value for _, tensor in stream for value in tensor.tolist()}


def test_a_generator_is_read_at_the_publish_and_only_then():
    seen, target = [], dict(pairs(0))
    with WeightPublisher(pairs(1, seen=seen), name="once") as publisher:
        assert (seen, publisher.version, publisher.subscribers) == ([], 0, [])
        with pytest.raises(PeerGoneError, match=r"first publish\(\)"):
            WeightSubscriber("once", target)
        run_id = publisher.run_id
        assert publisher.publish(version=700) == 700 and seen == list("abc")
        subscriber = WeightSubscriber("once", target)
        assert subscriber.pull() == 700 and values(target.items()) == {1}
        assert subscriber.run_id == publisher.run_id == run_id
        with pytest.raises(DevsafeError, match=r"publish\(source=generator\)"):
            publisher.publish()
        assert publisher.publish(source=pairs(2, "cab")) == subscriber.pull() == 701
        assert fingerprint(target) == fingerprint(pairs(2))


def test_a_subscriber_can_wait_for_the_first_version():
    with WeightPublisher(name="late") as publisher:
        later = threading.Timer(0.05, publisher.publish, kwargs={"source": pairs(4)})
        later.start()
        assert values(WeightSubscriber("late", timeout=60).stream(60)) == {4}
        later.join()


def test_a_generator_has_one_tensor_alive_at_a_time():
    def source():
        for name in "abc":
            tensor = torch.ones(4)
            gone = weakref.ref(tensor)
            yield name, tensor
            del tensor
            assert gone() is None

    with WeightPublisher() as publisher:
        assert [publisher.publish(source=source()) for _ in range(2)] == [1, 2]


def test_any_source_can_be_given_for_one_version():
    model, other, target = Counted(), Counted(), Counted()
    fill(model, 1)
    fill(other, 2)
    with WeightPublisher() as publisher:
        publisher.publish(source=model)
        subscriber = WeightSubscriber(publisher.name, target)
        assert subscriber.pull() == held(target) == 1
        assert publisher.publish(source=other.state_dict) == subscriber.pull() == held(target) == 2


def raising():
    yield from pairs(9, "ab")
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (raising, KeyboardInterrupt, None),
        (lambda: pairs(9, ""), DevsafeError, "no tensors"),
        (lambda: pairs(9, "aba"), DevsafeError, "both called 'a'"),
        (lambda: iter([torch.ones(2)]), TypeError, "Tensor"),
    ],
)
def test_a_first_generator_that_fails_leaves_no_file_and_no_layout(shm_folder, source, error, message):
    with WeightPublisher(source()) as publisher:
        with pytest.raises(error, match=message):
            publisher.publish()
        assert publisher.version == 0 and is_emptied(shm_folder)
        with pytest.raises(DevsafeError, match="no source"):
            publisher.publish()
        assert publisher.publish(source=pairs(1, "xy")) == 1
        assert list(WeightSubscriber(publisher.name).manifest) == ["x", "y"]


def test_a_generator_that_is_refused_is_read_to_its_end():
    with WeightPublisher() as publisher:
        publisher.publish(source=(spent := pairs(1)))
        seen = []
        with pytest.raises(WeightMismatchError, match="x: missing"):
            publisher.publish(source=pairs(2, "axbc", seen))
        assert seen == list("axbc")
        with pytest.raises(WeightMismatchError, match=r"(?s)ended early.*c: unexpected"):
            publisher.publish(source=pairs(2, "ab"))
        with pytest.raises(DevsafeError, match="only once"):
            publisher.publish(source=spent)
        assert values(WeightSubscriber(publisher.name).stream()) == {1}


def test_what_cannot_work_is_refused_before_anything_is_read():
    seen = []
    with pytest.raises(ValueError, match='transport="host"'):
        WeightPublisher(pairs(1, seen=seen), transport="ipc")
    with pytest.raises(TypeError, match=r"name .*''"):
        WeightPublisher(name="")
    with WeightPublisher(dict(pairs(0)), name="taken"):
        with pytest.raises(DevsafeError, match="already called"):
            WeightPublisher(name="taken").publish(source=pairs(1, seen=seen))
        with pytest.raises(DevsafeError, match=r"Call stream\(\)"):
            WeightSubscriber("taken").pull(None)
        with pytest.raises(DevsafeError, match=r"Call pull\(\)"):
            WeightSubscriber("taken", dict(pairs(0))).stream(None)
    assert not seen


def test_a_version_is_taken_when_its_stream_has_ended():
    with WeightPublisher(dict(pairs(1))) as publisher, WeightSubscriber(publisher.name) as subscriber:
        assert subscriber.stream() is None
        publisher.publish()
        stream = subscriber.stream()
        assert (stream.version, stream.run_id) == (1, publisher.run_id)
        for _ in stream:
            assert subscriber.version == 0 and not publisher.wait_for(1, timeout=0)
            publisher.publish(source=pairs(2))
        assert subscriber.version == 1 and publisher.wait_for(1, timeout=0) and list(stream) == []
        assert values(subscriber.stream()) == {2} and subscriber.stream() is None


@pytest.mark.parametrize("ending", ["dropped", "closed", "replaced", "subscriber closed"])
def test_an_abandoned_stream_holds_nothing_and_has_taken_nothing(shm_folder, ending):
    with WeightPublisher(dict(pairs(1))) as publisher, WeightSubscriber(publisher.name) as subscriber:
        publisher.publish()
        stream = subscriber.stream()
        next(stream)
        if ending == "dropped":
            del stream
        else:
            {"closed": stream.close, "replaced": subscriber.stream}.get(ending, subscriber.close)()
            with pytest.raises(DevsafeError, match="closed"):
                next(stream)
        assert subscriber.version == 0 and 1 not in [one.version for one in publisher.subscribers]
        for _ in range(3):
            publisher.publish()
        assert len(slots(shm_folder)) == 2


def test_a_stream_is_whole_whatever_the_publisher_does_meanwhile():
    with WeightPublisher(pairs(1)) as publisher:
        publisher.publish()
        subscriber = WeightSubscriber(publisher.name)
        stream = subscriber.stream()
        for value in 2, 3, 4:
            publisher.publish(source=pairs(value))
    assert values(stream) == {1} and values(subscriber.stream()) == {4}
    with pytest.raises(PeerGoneError, match="has closed"):
        subscriber.stream(None)


@pytest.mark.parametrize("keep", [False, True])
def test_a_stream_of_one_given_version(keep):
    with WeightPublisher(pairs(1)) as publisher:
        publisher.publish()
        publisher.publish(source=pairs(2))
        subscriber = WeightSubscriber(publisher.name, keep=keep)
        assert subscriber.stream(0.01, version=3) is None
        for _ in range(2):
            assert values(subscriber.stream(version=1)) == {1} and subscriber.version == 1
        publisher.publish(source=pairs(3))
        if keep:
            assert values(subscriber.stream(version=1)) == {1}
        else:
            with pytest.raises(DevsafeError, match=r"Version 1 .*keep=True"):
                subscriber.stream(version=1)


def test_a_follower_streams_from_a_restarted_publisher():
    publisher = WeightPublisher(pairs(1), name="restarts")
    publisher.publish(version=5)
    subscriber = WeightSubscriber("restarts", follow=True)
    assert values(subscriber.stream()) == {1}
    del publisher
    with WeightPublisher(pairs(2), name="restarts") as publisher:
        publisher.publish(version=5)
        assert values(subscriber.stream(version=5)) == {2} and subscriber.run_id == publisher.run_id


@linux
def test_a_first_version_that_finds_no_room_leaves_none_taken():
    run_in_tmpfs(
        """
import os, shutil, pytest, torch, devsafe
def layers(count):
    return ((str(number), torch.ones(2**18)) for number in range(count))

publisher = devsafe.WeightPublisher()
for count in 12, 5:  # too many for one copy, and for two
    with pytest.raises(devsafe.SharedMemoryError, match="Enlarge") as error:
        publisher.publish(source=(source := layers(count)))
    assert not list(source) and shutil.disk_usage(os.environ["DEVSAFE_SHM_DIR"]).used < 2**16
assert publisher.publish(source=layers(3)) == 1
""",
        mebibytes=8,
    )


LAYERS, LAYER_BYTES = 32, 2**21


def memory(field):
    """From /proc, as a fraction of the model."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return (
        int(next(line for line in lines if line.startswith(field)).split()[1]) * 1024 / LAYERS / LAYER_BYTES
    )


def publish_large(pipe):
    buffer = torch.ones(LAYER_BYTES // 4)  # New ones would add the noise of malloc.

    def layers(count):
        return ((str(number), buffer) for number in range(count))

    WeightPublisher(layers(2)).publish()  # loads the code
    before = memory("VmRSS")
    with WeightPublisher(name="large") as publisher:
        for _ in range(3):
            publisher.publish(source=layers(LAYERS))
            pipe.send(memory("VmHWM") - before)
            pipe.recv()


@linux
def test_neither_side_keeps_a_third_copy(shm_folder):
    """The publisher's peak counts the two versions in shared memory. The subscriber has no copy of its own."""
    engine, before = torch.ones(LAYER_BYTES // 4), memory("RssAnon")
    with child(publish_large) as (_, pipe):
        for _ in range(3):
            publishers_peak = receive(pipe)
            subscribers_peak = 0
            with WeightSubscriber("large") as subscriber:
                for _, tensor in subscriber.stream():
                    engine.copy_(tensor)
                    subscribers_peak = max(subscribers_peak, memory("RssAnon") - before)
            shared = sum(map(os.path.getsize, shm_folder.iterdir())) / LAYERS / LAYER_BYTES
            print(f"copies: {publishers_peak=:.2f} {subscribers_peak=:.2f} {shared=:.2f}")
            assert 1 < publishers_peak < 2.3 and subscribers_peak < 0.2 and 2 <= shared < 2.01
            pipe.send("next")
