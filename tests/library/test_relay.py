"""Ray nodes on loopback, each with its own shared memory."""

import sys

import pytest

from tests.processes import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray clusters need Linux")

SCRIPT = """
import os, time, warnings

from casebook.local_ray import local_cluster
import pytest, ray, torch

import devsafe
from devsafe.relay import Relay
from tests.library.weights import Counted, fill, held, until


@ray.remote(num_cpus=0, resources={"far": 1})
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


def publish(count):
    for _ in range(count):
        fill(model, model.step + 1)
        assert publisher.publish() == model.step
        time.sleep(0.005)


model = Counted()
publisher = devsafe.WeightPublisher(model, name="policy")
with pytest.raises(devsafe.DevsafeError, match="ray.init"):
    Relay("policy")

with local_cluster(num_cpus=0) as cluster:
    first = cluster.add_node(far=1)
    with Relay("policy") as relay:
        worker = Worker.remote()
        publish(1)
        assert ray.get(worker.follow.remote(1))[0] == [1, 1]
        following = worker.follow.remote(40)
        publish(39)
        values, files = ray.get(following)
        assert values == [40, 40]
        assert sum("." not in file for file in files) == 1, "both subscribers read one copy"
        until(lambda: relay.versions == {first: 40})

        with pytest.warns(RuntimeWarning, match=f"did not reach node {first}") as caught:
            cluster.kill_node(first)
            publish(10)
            until(lambda: any(first in str(warning.message) for warning in caught), 120)
        second = cluster.add_node(far=1)
        worker = Worker.remote()
        assert ray.get(worker.follow.remote(50))[0] == [50, 50], "a new node needs no new publish"
        until(lambda: relay.versions.get(second) == 50)
        publish(1)
    assert ray.get(worker.follow.remote(51))[0] == [51, 51], "closing delivers the last version"
    with pytest.raises(devsafe.PeerGoneError):
        ray.get(worker.follow.remote(52))
"""


def test_versions_reach_another_node_and_its_replacement(tmp_path):
    run_script(tmp_path, SCRIPT)
