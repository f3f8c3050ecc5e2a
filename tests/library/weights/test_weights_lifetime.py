"""Peers that are slow, stopped, killed, forked or interrupted, and what they leave behind."""

import gc
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback

import psutil
import pytest
import torch

from devsafe import DevsafeError, PeerGoneError, SharedMemoryError, WeightPublisher, WeightSubscriber
from devsafe._ipc import _system
from tests.library.weights.peers import Counted, child, fill, held, posix, receive, slots, step, until
from tests.library.weights.tmpfs import linux, run_in_tmpfs
from tests.processes import run_script

pytestmark = pytest.mark.usefixtures("shm_folder")


def follow(pipe, name, copy=True):
    model = Counted()
    subscriber = WeightSubscriber(name, model, copy=copy, timeout=60)
    while pipe.recv():
        pipe.send((subscriber.pull(timeout=None), held(model)))


def lead(pipe, name):
    model = Counted()
    publisher = WeightPublisher(model, name=name)
    while True:
        step(publisher, model)
        pipe.send(model.step)
        pipe.recv()


def ask(pipe):
    pipe.send(True)
    return receive(pipe)


def test_versions_count_from_one_and_a_slow_subscriber_skips_to_the_latest():
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert (subscriber.pull(), subscriber.version) == (None, 0)
        for _ in range(5):
            step(publisher, source)
        fill(source, -1)
        assert subscriber.pull() == subscriber.version == held(target) == 5
        assert subscriber.pull(timeout=0.01) is None


def test_workers_start_early_join_late_and_restart():
    model = Counted()
    with child(follow, "a name/with.anything") as (_, early):
        publisher = WeightPublisher(model, name="a name/with.anything")
        for version in 1, 2:
            step(publisher, model)
            with child(follow, publisher.name) as (_, late):
                assert ask(late) == ask(early) == (version, version)


def test_an_unrelated_program_joins_by_name(tmp_path):
    with WeightPublisher({"w": torch.arange(3)}, name="policy") as publisher:
        publisher.publish()
        source = """
            import sys, torch, devsafe
            target = {"w": torch.zeros(3, dtype=torch.int64)}
            print(devsafe.WeightSubscriber("policy", target).pull(), target["w"].tolist())
            left_open = devsafe.WeightPublisher(target, name="left open")
        """
        assert run_script(tmp_path, source).stdout == "1 [0, 1, 2]\n"
    del publisher
    until(lambda: not os.listdir(tmp_path / "shm"))


@pytest.mark.parametrize("futex", [True, False])
def test_a_waiting_subscriber_sleeps_and_is_woken(futex, monkeypatch):
    if not futex:
        monkeypatch.setattr(_system, "_FUTEX", None)  # As on macOS and Windows.
    # With no liveness check due, only the publisher can end the wait.
    monkeypatch.setattr("devsafe._weights._reader._LIVENESS_SECONDS", 1000)
    with WeightPublisher(Counted()) as publisher, WeightSubscriber(publisher.name, Counted()) as subscriber:
        before = time.thread_time()
        assert subscriber.pull(timeout=0.5) is None
        assert time.thread_time() - before < 0.1
        threading.Timer(0.05, publisher.publish).start()
        started = time.monotonic()
        assert subscriber.pull(timeout=60) == 1
        assert time.monotonic() - started < 30


def test_closing_ends_a_wait_in_another_thread():
    with WeightPublisher(Counted()) as publisher:
        subscriber = WeightSubscriber(publisher.name, Counted())
        threading.Timer(0.05, subscriber.close).start()
        with pytest.raises(DevsafeError, match=r"subscriber .* is closed"):
            subscriber.pull(timeout=None)


@pytest.mark.parametrize("copy", [True, False])
def test_the_last_version_outlives_its_publisher(copy):
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=copy)
        step(publisher, source)
    assert subscriber.pull() == 1
    subscriber.verify()
    with pytest.raises(PeerGoneError, match="keeps version 1"):
        subscriber.pull()
    with pytest.raises(DevsafeError, match="closed"):
        publisher.publish()
    subscriber.close()
    del subscriber
    assert held(target) == 1


def test_a_killed_publisher_is_noticed_and_its_successor_is_not_mistaken_for_it():
    source, target = Counted(), Counted()
    with child(lead, "policy") as (process, pipe):
        receive(pipe)
        subscriber = WeightSubscriber("policy", target)
        assert subscriber.pull() == 1
        with pytest.raises(DevsafeError, match=r"already.*'policy'"):
            WeightPublisher(source, name="policy")
        killed = []
        threading.Timer(0.1, lambda: (killed.append(time.monotonic()), process.kill())).start()
        with pytest.raises(PeerGoneError):
            subscriber.pull(timeout=None)
        assert time.monotonic() - killed[0] < 2
    with WeightPublisher(source, name="policy") as publisher:
        for _ in range(3):
            step(publisher, source)
        with pytest.raises(PeerGoneError):
            subscriber.pull()
        assert held(target) == 1
        assert WeightSubscriber("policy", target).pull() == held(target) == 3


def test_the_next_publisher_sweeps_the_dead_and_spares_the_living(shm_folder):
    with child(lead, "living") as (_, living):
        receive(living)
        before = set(os.listdir(shm_folder))
        with child(lead, "doomed") as (_, doomed):
            receive(doomed)
        assert set(os.listdir(shm_folder)) > before
        with pytest.raises(PeerGoneError, match=r"'doomed'.*timeout="):
            WeightSubscriber("doomed", Counted())
        WeightPublisher(Counted()).close()
        assert set(os.listdir(shm_folder)) == before
        assert ask(living) == WeightSubscriber("living", Counted()).pull() == 2


class Stalls(Counted):
    def set_extra_state(self, state):
        super().set_extra_state(state)
        self.pipe.send("inside pull")
        self.pipe.recv()


def stall_inside_pull(pipe, name):
    model = Stalls()
    model.pipe = pipe
    pipe.send((WeightSubscriber(name, model).pull(), held(model)))


@pytest.mark.parametrize("fate", ["resumes", "killed"])
def test_a_subscriber_stuck_inside_pull_costs_one_slot_for_a_while(fate, shm_folder):
    model = Counted()
    with WeightPublisher(model) as publisher:
        step(publisher, model)
        with child(stall_inside_pull, publisher.name) as (_, pipe):
            receive(pipe)
            for _ in range(50):
                step(publisher, model)
            assert len(slots(shm_folder)) == 3
            if fate == "resumes":
                assert ask(pipe) == (1, 1)
        for _ in range(50):
            step(publisher, model)
        until(lambda: len(slots(shm_folder)) == 2)


def test_one_idle_subscriber_keeps_only_its_own_copy(shm_folder):
    with WeightPublisher({"w": torch.ones(1)}) as publisher:
        workers = []
        for _ in range(6):
            workers.append(WeightSubscriber(publisher.name, {"w": torch.ones(1)}, keep=True))
            assert publisher.publish() == workers[-1].pull()
        del workers[:-1]
        for _ in range(20):
            publisher.publish()
        until(lambda: len(slots(shm_folder)) == 3)


def test_without_copy_a_version_stays_for_as_long_as_any_tensor_points_at_it(shm_folder):
    source, target, other = Counted(), Counted(), Counted()
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=False)
        step(publisher, source)
        subscriber.pull()
        kept = target.embed.weight.detach()
        for _ in range(5):
            step(publisher, source)
            assert subscriber.pull() == held(target)
        assert len(slots(shm_folder)) == 3
        target.embed.weight.data.zero_()
        assert WeightSubscriber(publisher.name, other, copy=False).pull() == held(other) == 6
        subscriber.close()
        for _ in range(5):
            step(publisher, source)
        assert kept.eq(1).all()
        assert held(other) == 6


@posix
def test_files_removed_under_a_running_publisher_cause_an_error_and_no_stale_or_torn_weights(shm_folder):
    source, first, second = Counted(), Counted(), Counted()
    with WeightPublisher(source) as publisher:
        early, late = (WeightSubscriber(publisher.name, model, copy=False) for model in (first, second))
        step(publisher, source)
        early.pull()
        step(publisher, source)
        for file in shm_folder.iterdir():
            file.unlink()
        assert late.pull() == 2
        for _ in range(3):
            step(publisher, source)
        WeightPublisher(source).close()  # Its sweep takes the slot that was added since.
        with pytest.raises(SharedMemoryError, match="RemoveIPC"):
            late.pull()
        assert (held(first), held(second)) == (1, 2)


def test_verify_needs_keep_once_the_publisher_has_run_ahead():
    source = Counted()
    with WeightPublisher(source) as publisher:
        for keep in False, True:
            subscriber = WeightSubscriber(publisher.name, Counted(), keep=keep)
            step(publisher, source)
            subscriber.pull()
            for _ in range(3):
                step(publisher, source)
            if keep:
                subscriber.verify()
            else:
                with pytest.raises(DevsafeError, match="keep=True"):
                    subscriber.verify()


def test_a_failing_set_extra_state_leaves_the_old_version():
    class Picky(Counted):
        def set_extra_state(self, state):
            super().set_extra_state(state)
            assert self.step != 2

    source, target = Counted(), Picky()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        step(publisher, source)
        subscriber.pull()
        step(publisher, source)
        with pytest.raises(AssertionError):
            subscriber.pull()
        assert subscriber.version == held(target) == 1


def test_a_target_that_cannot_be_written_says_that_it_holds_no_version():
    class Failing(torch.Tensor):
        broken = False

        def copy_(self, *arguments, **options):
            if Failing.broken:
                raise torch.OutOfMemoryError
            return super().copy_(*arguments, **options)

    target = {"w": torch.zeros(2, 3).t().as_subclass(Failing)}
    with WeightPublisher({"w": torch.ones(3, 2)}) as publisher:
        subscriber = WeightSubscriber(publisher.name, target)
        assert publisher.publish() == subscriber.pull()
        publisher.publish()
        Failing.broken = True
        with pytest.raises(DevsafeError, match="no whole version"):
            subscriber.pull()
        assert subscriber.version == 0
        Failing.broken = False
        assert subscriber.pull() == 2


def interrupted(call, line):
    """Raise KeyboardInterrupt at the `line`th line that the library runs. Says whether it got that far."""

    def trace(frame, event, _):
        nonlocal line
        if event == "line" and (line := line - 1) == 0:
            # Python itself swallows whatever is raised in a finalizer.
            callers = {up.f_code.co_qualname for up, _ in traceback.walk_stack(frame)}
            if not any(name.endswith(("__del__", "finalize.__call__")) for name in callers):
                raise KeyboardInterrupt
            line = 1
        return trace if frame.f_globals["__name__"].startswith("devsafe._") else None

    # A trace can also raise between a `with` body and its exit, so only this thread may use the object again.
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert line > 0, "the interruption was swallowed"
    return False


@pytest.mark.parametrize("copy", [True, False])
def test_ctrl_c_at_any_line_of_pull_leaves_one_whole_version(copy, shm_folder):
    source, target, line = Counted(depth=1), Counted(depth=1), 1
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=copy)
        step(publisher, source)
        while interrupted(subscriber.pull, line):
            assert subscriber.version == held(target), line
            subscriber.pull()
            step(publisher, source)
            line += 1
        assert line > 100
        assert len(slots(shm_folder)) <= 4


def test_ctrl_c_at_any_line_of_pull_keeps_the_version_held():
    with WeightPublisher({"w": torch.ones(1)}) as publisher:
        subscriber = WeightSubscriber(publisher.name, {"w": torch.ones(1)}, keep=True)
        assert publisher.publish() == subscriber.pull()
        line = 1
        while publisher.publish() and interrupted(subscriber.pull, line):
            publisher.publish(), publisher.publish(), publisher.publish()
            subscriber.verify()
            line += 1
    assert line > 100


def test_ctrl_c_at_any_line_of_publish_leaves_one_whole_version():
    source, target, line = Counted(depth=1), Counted(depth=1), 1
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        publisher.publish()
        while interrupted(publisher.publish, line):
            subscriber.pull()
            held(target)
            fill(source, -line)
            assert publisher.publish() == subscriber.pull()
            assert held(target) == -line
            fill(source, line := line + 1)
        assert line > 50


def lead_and_fork(pipe, name):
    model = Counted()
    publisher = WeightPublisher(model, name=name)
    step(publisher, model)
    if os.fork():
        time.sleep(60)
    with pytest.raises(DevsafeError, match="parent process"):
        publisher.publish()
    publisher.close()
    pipe.send("forked")
    pipe.poll(60)


@posix
def test_a_forked_child_neither_closes_its_parents_publisher_nor_keeps_it_alive():
    with child(lead_and_fork, "policy") as (process, pipe):
        receive(pipe)
        subscriber = WeightSubscriber("policy", Counted())
        assert (subscriber.pull(), subscriber.pull()) == (1, None)
        os.kill(process.pid, signal.SIGKILL)
        with pytest.raises(PeerGoneError):
            subscriber.pull(timeout=2)


def follow_and_fork(pipe, name):
    model = Counted()
    subscriber = WeightSubscriber(name, model, copy=False)
    subscriber.pull()
    if os.fork():
        os._exit(0)
    pipe.send("forked")
    pipe.recv()
    pipe.send((held(model), subscriber.pull(), held(model)))


@posix
def test_a_forked_child_keeps_the_version_that_it_points_at():
    model = Counted()
    with WeightPublisher(model) as publisher:
        step(publisher, model)
        with child(follow_and_fork, publisher.name) as (process, pipe):
            receive(pipe)
            process.join()
            for _ in range(5):
                step(publisher, model)
            assert ask(pipe) == (1, 6, 6)


def sync_many(pipe, copy):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    source, target = ({str(key): torch.zeros(16) for key in range(2000)} for _ in range(2))
    source["large"], target["large"] = torch.zeros(2**18), torch.zeros(2**18)
    samples, process = [], psutil.Process()
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=copy)
        for _ in range(2):
            for _ in range(50 if copy else 8):
                assert publisher.publish() == subscriber.pull()
            samples.append((process.num_fds(), process.memory_info().rss))
    pipe.send(samples)


@posix
@pytest.mark.parametrize("copy", [True, False])
def test_descriptors_and_memory_stay_flat(copy):
    with child(sync_many, copy) as (_, pipe):
        early, late = receive(pipe)
    assert early[0] == late[0]
    assert late[1] - early[1] < 2**22


@posix
def test_closing_releases_every_descriptor(shm_folder):
    gc.collect()
    before = psutil.Process().num_fds()
    with WeightPublisher(Counted()) as publisher, WeightSubscriber(publisher.name, Counted()) as subscriber:
        assert publisher.publish() == subscriber.pull()
    assert (psutil.Process().num_fds(), os.listdir(shm_folder)) == (before, [])


def test_shared_memory_is_two_copies_of_the_unique_bytes(shm_folder):
    model = Counted()
    unique = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    with WeightPublisher(model) as publisher:
        subscribers = [WeightSubscriber(publisher.name, Counted(), copy=copy) for copy in (True, False)]
        for _ in range(10):
            step(publisher, model)
            assert [subscriber.pull() for subscriber in subscribers] == [model.step] * 2
        assert sum(file.stat().st_size for file in shm_folder.iterdir()) < 2 * unique + 8192


def test_more_than_the_machine_has_is_refused_with_the_figures(shm_folder):
    with pytest.raises(SharedMemoryError, match=r"2,251,799,813,6[\d,]+ bytes .* and [\d,]+ are free"):
        WeightPublisher({"w": torch.zeros(1, dtype=torch.uint8).expand(2**50)})
    assert not os.listdir(shm_folder)


IN_64_MB = """
import pytest, torch
from devsafe import SharedMemoryError, WeightPublisher, WeightSubscriber

make = lambda megabytes: {"w": torch.zeros(megabytes * 2**20, dtype=torch.uint8)}
with pytest.raises(SharedMemoryError, match="83,886,208 bytes .* 67,10.,... are free"):
    WeightPublisher(make(40))

source, first, second = make(25), make(25), make(25)
publisher = WeightPublisher(source)
holders = [WeightSubscriber(publisher.name, target, copy=False) for target in (first, second)]
for version in range(1, 5):
    source["w"].fill_(version)
    assert publisher.publish() == version, "one holder and no room for a third copy"
    if version == 1:
        holders[0].pull()
assert holders[1].pull() == 4
with pytest.raises(SharedMemoryError, match="keep or are copying"):
    publisher.publish()
assert first["w"].eq(1).all() and second["w"].eq(4).all()
assert holders[0].pull() == 4 and publisher.publish() == 5
"""


@linux
def test_a_containers_64_mb():
    run_in_tmpfs(IN_64_MB)


@posix
def test_files_are_private_and_the_manifest_is_json(shm_folder):
    with WeightPublisher({"w": torch.ones(2)}):
        assert {file.stat().st_mode & 0o777 for file in shm_folder.iterdir()} == {0o600}
        head = next(file for file in shm_folder.iterdir() if not file.suffix)
        assert json.loads(head.read_bytes()[64:])["tensors"] == [["w", "w", "float32", [2], 0]]


def test_another_format_is_refused(shm_folder):
    with WeightPublisher(Counted()) as publisher:
        with next(file for file in shm_folder.iterdir() if not file.suffix).open("r+b") as head:
            head.seek(24)
            head.write(b"\x09")
        with pytest.raises(DevsafeError, match="another release"):
            WeightSubscriber(publisher.name, Counted())


def test_pickling_says_to_send_the_name():
    with WeightPublisher(Counted()) as publisher:
        for end in publisher, WeightSubscriber(publisher.name, Counted()):
            with pytest.raises(TypeError, match="name"):
                pickle.dumps(end)
