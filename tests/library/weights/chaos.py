"""Kills and stops publishers and subscribers at random, and looks for a torn read, a hang or a leak.

    python -m tests.library.weights.chaos --versions 10000 --faults 100

Then it kills ranks of a sharded publisher. The seed fixes which fault hits whom and after how many versions.
The scheduler picks the instant.
"""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import time
from collections import Counter

import psutil
import torch
import torch.distributed as dist

from devsafe import PeerGoneError, WeightPublisher, WeightSubscriber
from devsafe._ipc._regions import folder as shared_folder
from tests.library.weights.peers import CONTEXT, Counted, fill, held, slots, start, until
from tests.processes import LOOPBACK

# Big enough that most signals land inside a copy.
WIDTH = 1000
COPIES = [True, True, False]
# The others subscribe anew after each death.
FOLLOWS = [False, True, True]
# The publisher waits for its subscribers now and then. One that is stopped makes it give up.
WAIT_EVERY, WAIT_SECONDS = 10, 0.2
PUBLISHER = len(COPIES)
WAITS = PUBLISHER + 1
# Each publisher fills its versions from its own range, so that a mix of two publishers shows too.
RANGE = 100_000


def lead(counts, generation):
    model = Counted(WIDTH)
    publisher = WeightPublisher(model, name="chaos")
    for version in range(1, RANGE):
        fill(model, generation % 160 * RANGE + version)
        assert publisher.publish() == version
        counts[PUBLISHER] += 1
        if version % WAIT_EVERY == 0:
            before = {subscriber.pid for subscriber in publisher.subscribers}
            if publisher.wait_for(version, WAIT_SECONDS):
                after = publisher.subscribers
                assert all(one.version == version for one in after if one.pid in before), after
                assert len(after) <= len(COPIES), f"the dead are listed: {after}"
                counts[WAITS] += 1


def follow(counts, index):
    model = Counted(WIDTH)
    while True:
        options = {"copy": COPIES[index], "follow": FOLLOWS[index]}
        with WeightSubscriber("chaos", model, timeout=None, **options) as subscriber:
            value = held(model)
            try:
                while True:
                    before, run_id, generation = subscriber.version, subscriber.run_id, value // RANGE
                    version = subscriber.pull(timeout=None)
                    value = held(model)
                    assert version == subscriber.version == value % RANGE
                    if subscriber.run_id == run_id:
                        assert version > before and value // RANGE == generation
                    else:
                        assert run_id is None or (FOLLOWS[index] and value // RANGE != generation)
                    counts[index] += 1
            except PeerGoneError as error:
                assert not FOLLOWS[index] and not error.closed
            assert held(model) == value


class Run:
    def __init__(self, folder):
        self.folder, self.generation = folder, 0
        self.counts = CONTEXT.RawArray("q", WAITS + 1)
        self.processes = [self.launch(index) for index in range(PUBLISHER + 1)]
        self.peaks = Counter()

    def launch(self, index):
        self.generation += 1
        return (
            start(lead, self.counts, self.generation)
            if index == PUBLISHER
            else start(follow, self.counts, index)
        )

    def healthy(self):
        assert all(process.is_alive() for process in self.processes), "a process failed; see its traceback"
        self.peaks["slots"] = max(self.peaks["slots"], len(slots(self.folder)))
        return True

    def progress(self, indices, count):
        """Fails if one of these processes hangs."""
        goals = {index: self.counts[index] + count for index in indices}
        until(lambda: self.healthy() and all(self.counts[index] >= goals[index] for index in goals), 120)

    def fault(self, kind, victim):
        process, others = self.processes[victim], set(range(PUBLISHER + 1)) - {victim}
        self.peaks["descriptors"] = max(self.peaks["descriptors"], psutil.Process(process.pid).num_fds())
        if kind == "kill":
            process.kill()
            process.join()
            self.processes[victim] = self.launch(victim)
        else:
            os.kill(process.pid, signal.SIGSTOP)
            if victim == PUBLISHER:
                time.sleep(0.05)
            else:
                self.progress(others, 5)
            os.kill(process.pid, signal.SIGCONT)
        self.progress(range(PUBLISHER + 1), 2)


def chaos(versions, faults, seed, folder):
    rng, run, dealt = random.Random(seed), Run(folder), Counter()
    try:
        run.progress(range(PUBLISHER + 1), 1)
        for due in sorted(rng.randrange(versions) for _ in range(faults)):
            run.progress([PUBLISHER], due - run.counts[PUBLISHER])
            kind, victim = rng.choice(["kill", "stop"]), rng.choice([PUBLISHER, rng.randrange(PUBLISHER)])
            run.fault(kind, victim)
            dealt[f"{kind} {'publisher' if victim == PUBLISHER else 'subscriber'}"] += 1
            if dealt.total() % 10 == 0:
                print(f"{dealt.total()} faults, {run.counts[PUBLISHER]:,} versions", flush=True)
        run.progress([PUBLISHER], versions - run.counts[PUBLISHER])
    finally:
        for process in run.processes:
            process.kill()
            process.join()
    # A subscriber without copy holds two versions while it moves from one to the next.
    assert run.peaks["slots"] <= 2 + len(COPIES) + COPIES.count(False)
    assert run.counts[WAITS], "no wait ended in time"
    assert run.peaks["descriptors"] <= 48
    WeightPublisher(Counted()).close()
    assert not os.listdir(folder), "shared memory leaked"
    return {
        "versions": run.counts[PUBLISHER],
        "pulls checked": sum(run.counts[:PUBLISHER]),
        "waits that ended in time": run.counts[WAITS],
        **dealt,
        **run.peaks,
    }


RANKS = 4
# Ranks notice a death at once. This only has to tell that from waiting for a timeout, on a busy machine.
NOTICE_SECONDS = 20


def lead_as_rank(rank, store, folders, versions):
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ.update(LOOPBACK, DEVSAFE_SHM_DIR=folders[rank * len(folders) // RANKS])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    state = {key: distribute_tensor(torch.zeros(WIDTH + 1, WIDTH), mesh, [Shard(0)]) for key in "ab"}
    publisher = WeightPublisher(state, name="chaos")
    try:
        for version in range(1, RANGE):
            for tensor in state.values():
                tensor.to_local().fill_(version)
            versions[rank] = publisher.publish()
    except PeerGoneError:
        versions[rank] = -1
        time.sleep(600)  # The others must not depend on this rank's exit to hear of the death.


def kill_a_rank(rng, folder, nodes):
    """Kill one rank of a sharded publisher, and return how many seconds the last of the others took to hear."""
    folders = [tempfile.mkdtemp(dir=folder) for _ in range(nodes)]
    versions, victim = CONTEXT.RawArray("q", RANKS), rng.randrange(RANKS)
    store = os.path.join(tempfile.mkdtemp(dir=folder), "store")
    ranks = [start(lead_as_rank, rank, store, folders, versions) for rank in range(RANKS)]
    try:
        followers = []
        for node in folders:
            os.environ["DEVSAFE_SHM_DIR"] = node
            target = {key: torch.zeros(WIDTH + 1, WIDTH) for key in "ab"}
            followers.append((WeightSubscriber("chaos", target, timeout=120), target))

        def check(at_least):
            for subscriber, target in followers:
                with contextlib.suppress(PeerGoneError):
                    subscriber.pull(timeout=60, at_least=at_least)
                assert all(tensor.eq(subscriber.version).all() for tensor in target.values()), "torn"
                assert subscriber.version >= at_least, "a whole version was lost"

        for version in range(1, rng.randrange(2, 6)):
            check(version)
        time.sleep(rng.uniform(0, 0.03))
        ranks[victim].kill()
        killed, last = time.monotonic(), max(versions)
        until(lambda: list(versions).count(-1) == RANKS - 1, NOTICE_SECONDS)
        seconds = time.monotonic() - killed
        check(last)
    finally:
        for process in ranks:
            process.kill()
            process.join()
        os.environ["DEVSAFE_SHM_DIR"] = str(folder)
    return seconds


def sharded_chaos(kills, seed, folder):
    rng = random.Random(seed)
    seconds = [kill_a_rank(rng, folder, nodes=1 + kill % 2) for kill in range(kills)]
    return {"ranks killed": kills, "longest wait for the error, in seconds": round(max(seconds), 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in ("--versions", 10_000), ("--faults", 100), ("--rank-kills", 20), ("--seed", 0):
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=shared_folder()) as folder:
        os.environ["DEVSAFE_SHM_DIR"] = folder
        print("No torn read, hang or leak:", chaos(options.versions, options.faults, options.seed, folder))
        print("No torn read or hang:", sharded_chaos(options.rank_kills, options.seed, folder))
