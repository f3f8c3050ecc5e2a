"""`sync` and `verify` through vLLM's own HTTP server, with two independent replicas of two ranks each."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from devsafe import DevsafeError, PeerGoneError, WeightMismatchError, WeightPublisher
from devsafe.integrations.vllm import sync, verify
from tests.vllm.engines import Server, first_values, free_port, running_ahead, train

pytestmark = pytest.mark.filterwarnings("ignore:vLLM's loader has no use for")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), ranks=2, replicas=2, tied=True) as engine:
        yield engine


def is_paused(engine):
    return engine.request("GET", "/is_paused")["is_paused"]


def test_every_replica_follows_the_trainer(engine, trainer, publisher):
    for version in (1, 2, 700):
        train(trainer)
        publisher.publish(version)
        assert sync(engine.llm, publisher.name) == verify(engine.llm + "/", publisher.name) == version
        engine.assert_holds(trainer)
        assert engine.request("GET", "/weight_info") == {"weight_version": str(version)}


def test_each_prefix_cache_is_reset_only_for_a_newer_version(engine, publisher):
    for _ in range(2):
        assert publisher.publish() == sync(engine.llm, publisher.name)
        assert [engine.cached_tokens(replica) for replica in (0, 1)] == [0, 0]
        sync(engine.llm, publisher.name)
        assert all(engine.cached_tokens(replica) > 0 for replica in (0, 1))


def test_requests_that_arrive_meanwhile_are_served(engine, publisher):
    with ThreadPoolExecutor(4) as pool:
        answers = []
        for _ in range(5):
            answers += [pool.submit(engine.cached_tokens, number % 2) for number in range(20)]
            assert publisher.publish() == sync(engine.llm, publisher.name)
        assert all(answer.result() >= 0 for answer in answers)


def test_a_server_that_its_user_paused_stays_paused(engine, trainer, publisher):
    engine.request("POST", "/pause")
    assert publisher.publish() == sync(engine.llm, publisher.name)
    assert is_paused(engine)
    engine.request("POST", "/resume")
    engine.assert_holds(trainer)


def test_errors_keep_their_types(engine):
    engine.assert_refuses("no'body\" {x}", DevsafeError, "body")
    engine.assert_refuses("nobody", PeerGoneError, "No publisher called 'nobody'")
    with WeightPublisher(engine.trainer(intermediate_size=128)) as publisher:
        publisher.publish()
        engine.assert_refuses(publisher.name, WeightMismatchError, "too small for .*gate_proj")


def test_a_replica_that_misses_a_version_once_catches_up(engine, trainer, publisher):
    engine.call("fail_next_load", "1", "0")
    assert publisher.publish() == sync(engine.llm, publisher.name)
    engine.assert_holds(trainer)


def test_a_replica_that_cannot_take_the_version_is_named(engine, trainer, publisher):
    engine.call("fail_next_load", "1", "0", "5")
    publisher.publish()
    with pytest.raises(DevsafeError, match=r"replicas still differ.*Replica 1 failed.*no room for a layer"):
        sync(engine.llm, publisher.name)
    assert not is_paused(engine)
    assert sync(engine.llm, publisher.name) == 1
    engine.assert_holds(trainer)


def test_replicas_never_pass_with_different_versions_of_a_trainer_that_runs_ahead(engine):
    agreed = 0
    with running_ahead(engine, pause=0.02) as publisher:
        for _ in range(20):
            try:
                version = sync(engine.llm, publisher.name)
            except DevsafeError as error:
                assert "replicas still differ" in str(error)
            else:
                agreed += 1
                assert first_values(engine.parameters()) == {(version - 1) % 256}
    assert agreed


@pytest.mark.parametrize("replicas", ["0", "1", "01"])
def test_verify_names_the_replica_and_the_rank(engine, trainer, publisher, replicas):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    for replica in replicas:
        engine.call("flip_last_bit", replica, "0", "model.norm.weight")
    before = engine.parameters()
    with pytest.raises(WeightMismatchError) as caught:
        verify(engine.llm, publisher.name)
    for replica in "01":
        assert (f"replica {replica}, rank 0: model.norm.weight" in str(caught.value)) == (replica in replicas)
    torch.testing.assert_close(engine.parameters(), before, rtol=0, atol=0)
    engine.cached_tokens(1)
    assert sync(engine.llm, publisher.name) == verify(engine.llm, publisher.name)
    engine.assert_holds(trainer)
    assert engine.cached_tokens(1) == 0


def test_no_proxy_from_the_environment_is_used(engine, publisher, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert publisher.publish() == sync(engine.llm, publisher.name)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_wrong_url_is_explained(engine):
    with pytest.raises(ValueError, match="server's URL"):
        sync(engine.llm.removeprefix("http://"), "policy")
    with pytest.raises(DevsafeError, match="without /v1"):
        sync(f"{engine.llm}/v1", "policy")
    with pytest.raises(DevsafeError, match="Check that the server is running"):
        sync(f"http://127.0.0.1:{free_port()}", "policy")


def test_a_server_with_no_back_end_is_refused_and_still_serves(tmp_path):
    engine = Server(tmp_path)
    engine.extra = ()
    with engine:
        engine.assert_refuses("policy", DevsafeError, "--weight-transfer-config")
