"""Ray nodes on loopback, each with its own shared memory."""

import sys

import pytest

from tests.library.weights.tmpfs import can_mount
from tests.processes import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray clusters need Linux")

SCRIPT = """
import os, re, shutil, time, warnings
from functools import partial
from types import SimpleNamespace

from tests.ray_nodes import local_cluster, ray_job
import pytest, ray, torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import devsafe
from devsafe.relay import Relay
from tests.library.weights.peers import Counted, fill, held, slots, until

is_private = os.environ["SHM_IS"] == "private"


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self):
        self.models = [Counted(), Counted()]
        self.subscribers = [
            devsafe.WeightSubscriber("policy", model, copy=copy, timeout=120)
            for model, copy in zip(self.models, (True, False))
        ]

    def follow(self, last):
        for model, subscriber in zip(self.models, self.subscribers):
            while subscriber.version < last:
                assert subscriber.pull(timeout=120) == held(model)
            subscriber.verify()
        return [held(model) for model in self.models], os.listdir(os.environ["DEVSAFE_SHM_DIR"])

    def move_beside_the_store(self):
        self.subscribers.clear()
        folder = os.environ["DEVSAFE_SHM_DIR"]
        os.rmdir(folder)
        os.mkdir("/dev/shm/far")
        os.symlink("/dev/shm/far", folder)

    def subscribe(self, name):
        self.models = [Counted()]
        self.subscribers = [devsafe.WeightSubscriber(name, self.models[0], timeout=120)]

    def own(self, name, width):
        model = Counted(width)
        fill(model, 5)
        if hasattr(self, "publisher"):
            self.publisher.close()
        self.publisher = devsafe.WeightPublisher(model, name=name)
        self.publisher.publish(5)


def start_worker(node):
    return Worker.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()


def leave_free(mebibytes):
    with open("/dev/shm/ballast", "a") as ballast:
        size = ballast.tell() + shutil.disk_usage("/dev/shm").free - mebibytes * 2**20
        ballast.truncate(size)
        os.posix_fallocate(ballast.fileno(), 0, size)


def hear(pattern, action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action()
        until(lambda: any(re.search(pattern, str(warning.message)) for warning in caught), 120)
    return result


def publish(count):
    for _ in range(count):
        fill(model, model.step + 1)
        assert publisher.publish() == model.step
        time.sleep(0.005)


model = Counted()
publisher = devsafe.WeightPublisher(model, name="policy")
with pytest.raises(devsafe.DevsafeError, match="ray.init"):
    Relay("policy")
with pytest.raises(TypeError, match="Pass a function"):
    Relay("policy", nodes=["an id"])

with local_cluster(ray_job, num_cpus=0, num_gpus=0, object_store_memory=100 * 2**20) as cluster:
    first = cluster.add_node()  # It offers nothing, but the cluster has no card, so it is chosen.
    with Relay("policy") as relay:
        worker = start_worker(first)
        publish(1)
        assert ray.get(worker.follow.remote(1))[0] == [1, 1]
        following = worker.follow.remote(40)
        publish(39)
        values, files = ray.get(following)
        assert values == [40, 40]
        copies = [file for file in files if "." not in file and "@subscriber" not in file]
        assert len(copies) == 1, "both subscribers read one copy"
        until(lambda: relay.versions == {first: 40})
        assert publisher.wait_for(40, timeout=60) and len(publisher.subscribers) == 1

        with pytest.warns(RuntimeWarning, match=f"did not reach node {first}") as caught:
            cluster.kill_node(first)
            publish(10)
            until(lambda: any(first in str(warning.message) for warning in caught), 120)
        second = cluster.add_node(NPU=1)
        cluster.add_node()  # Now there is a card, so this one is left out.
        worker = start_worker(second)
        assert ray.get(worker.follow.remote(50))[0] == [50, 50], "a new node needs no new publish"
        until(lambda: relay.versions == {second: 50})
        publish(1)
    assert ray.get(worker.follow.remote(51))[0] == [51, 51], "closing delivers the last version"
    with pytest.raises(devsafe.PeerGoneError, match="has closed"):
        ray.get(worker.follow.remote(52))
    publisher.close()

    # From here on the versions are on a card, and have numbers of the trainer's choosing.
    model, chosen = Counted().cuda(), {second}
    publisher = devsafe.WeightPublisher(model, name="resumed", transport="ipc")
    fill(model, 700)
    publisher.publish(700)
    resume = partial(Relay, "resumed", nodes=lambda node: node["NodeID"] in chosen)
    if is_private:
        ray.get(worker.move_beside_the_store.remote())
        leave_free(50)  # Ample for the weights, but not for a store as well.
        with pytest.raises(devsafe.SharedMemoryError, match="object store may yet take"):
            resume()
        Relay("resumed", nodes=lambda node: False).close()  # It writes nothing, so it needs no room.
        leave_free(150)  # Enough for this node's store, but not for the other's.
        relay = hear(f"(?s)did not reach node {second}.*object store may yet take", resume)
        assert not slots("/dev/shm/far")
        leave_free(300)
    else:
        # Other programs use this /dev/shm, so it only seems full, and only to this node.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50 * 2**20))
            with pytest.raises(devsafe.SharedMemoryError, match="object store may yet take"):
                resume()
        relay = resume()
    with relay:
        worker.subscribe.remote("resumed")
        assert ray.get(worker.follow.remote(700))[0] == [700]
        fill(model, 900)
        if is_private:
            leave_free(50)
            hear("object store may yet take", partial(publisher.publish, 900))
            assert relay.versions == {second: 700}
            leave_free(300)
        else:
            publisher.publish(900)
        assert ray.get(worker.follow.remote(900))[0] == [900]

        chosen.clear()
        with pytest.raises(devsafe.PeerGoneError):
            ray.get(worker.follow.remote(901))
        assert relay.versions == {}
        until(lambda: ray.get(worker.follow.remote(900))[1] == [])

        # A publisher of another model under this name is a mistake. One of this model serves its node.
        ray.get(worker.own.remote("resumed", 8))
        hear("already called", partial(chosen.add, second))
        ray.get(worker.own.remote("resumed", 300))
        until(lambda: relay.versions == {}, 120)
        publisher.publish(1000)
        worker.subscribe.remote("resumed")
        assert ray.get(worker.follow.remote(5))[0] == [5]
"""

# The first fork server is outside the namespace, so this program starts one inside.
LAUNCHER = """
import sys
from tests.processes import run_script

folder, source, shm = sys.argv[1:]
env = {"DEVSAFE_SHM_DIR": "/dev/shm", "SHM_IS": shm}
run_script(folder, source, sim="--devices 1", env=env, timeout=500)
"""
# A /dev/shm of the test's own, which it can fill without harm to other programs.
IN_NAMESPACE = """
import os, sys
mount = 'mount -t tmpfs -o size=400m tmpfs /dev/shm && exec "$@"'
os.execvp("unshare", ["unshare", "-rm", "sh", "-c", mount, "sh", sys.executable, *sys.argv[1:]])
"""


def test_versions_reach_the_chosen_nodes_and_leave_room_for_ray(tmp_path):
    if can_mount():
        run("-c", IN_NAMESPACE, "-c", LAUNCHER, tmp_path, SCRIPT, "private", fresh=True, timeout=600)
    else:
        run("-c", LAUNCHER, tmp_path, SCRIPT, "shared", timeout=600)
