"""`share` between real processes, on the host."""

import collections
import dataclasses
import gc
import os
import pickle
import re
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, tensorclass
from torch.nn.utils.rnn import pack_sequence

from devsafe import DevsafeError, PeerGoneError, check_device, share
from tests import receivers
from tests.library.weights.peers import posix
from tests.processes import run_script
from tests.receivers import own_files, read, running

every_transport = pytest.mark.parametrize("transport", ["auto", "host", "copy"])
SIZE = 10_000
EXPECTED = {"x": ("cpu", list(range(SIZE)))}


@pytest.fixture(scope="module")
def pool():
    with receivers.CONTEXT.Pool(2) as pool:
        yield pool


@pytest.fixture(autouse=True)
def _no_earlier_parcels():
    share(None)
    gc.collect()


def round_trip(obj, device=None, transport="host"):
    return pickle.loads(pickle.dumps(share(obj, transport=transport))).open(device)


@every_transport
def test_every_route(pool, transport):
    found = receivers.by_every_route(lambda: receivers.make(SIZE, "cpu", transport), pool)
    assert found == dict.fromkeys(["pool", "queue", "argument", "pipe"], EXPECTED)


@every_transport
def test_each_open_is_a_snapshot_of_its_own(pool, transport):
    x = torch.arange(SIZE, dtype=torch.float32)
    parcel = share({"x": x}, transport=transport)
    x += 1
    parcel.open()["x"].zero_()
    assert pool.map(receivers.read_and_spoil, [parcel] * 4, chunksize=1) == [EXPECTED] * 4
    assert read(parcel) == EXPECTED
    assert x[0] == 1
    assert not x.is_shared()


@every_transport
def test_a_receiver_can_pass_a_parcel_on(pool, transport):
    made = pool.apply(receivers.make, (SIZE, "cpu", transport))
    assert pool.apply(read, (pool.apply(receivers.pass_on, (made,)),)) == EXPECTED


@every_transport
def test_one_pickle_can_be_loaded_many_times(transport):
    data = pickle.dumps(receivers.make(SIZE, "cpu", transport))
    assert [read(pickle.loads(data)) for _ in range(3)] == [EXPECTED] * 3


def test_a_parcel_outlives_its_sender_in_a_plain_pickle(tmp_path):
    source = f"""
        import pickle, torch, devsafe
        for transport in ("auto", "copy", "host"):
            with open(transport, "wb") as file:
                pickle.dump(devsafe.share({{"x": torch.arange({SIZE})}}, transport=transport), file)
    """
    run_script(tmp_path, source, cwd=tmp_path, env={"DEVSAFE_SHM_DIR": str(tmp_path)})
    for name in ("auto", "copy", "host"):
        assert read(pickle.loads((tmp_path / name).read_bytes())) == EXPECTED
    assert receivers.eventually(lambda: not list(tmp_path.glob("*devsafe-*")))


def test_a_parcel_that_has_arrived_outlives_its_sender():
    with running(receivers.send_and_wait, SIZE, "cpu", "host", pipe_first=True) as (_, pipe):
        parcel = pipe.recv()
    assert parcel.transport == "host"
    assert read(parcel) == EXPECTED


def test_a_sender_waits_a_moment_for_its_parcel_to_arrive():
    with running(receivers.send_and_wait, SIZE, "cpu", "host", pipe_first=True) as (sender, pipe):
        pipe.poll(None)
        pipe.send("exit")
        sender.join(0.1)
        assert read(pipe.recv()) == EXPECTED


def test_a_sender_that_exits_before_its_parcel_arrives():
    """pytorch#45831"""
    with running(receivers.send_and_wait, SIZE, "cpu", "host", pipe_first=True) as (sender, pipe):
        pipe.send("exit")
        sender.join()
        assert read(pipe.recv()) == EXPECTED


QUEUED = """
    import multiprocessing, os, torch, devsafe
    from tests.receivers import eventually

    def files():
        return [name for name in os.listdir() if "devsafe-" in name]

    def produce(put):
        for number in range(3):
            put(devsafe.share(torch.full((5000,), number), transport="host"))

    def finished(put):
        producer = context.Process(target=produce, args=(put,))
        producer.start()
        producer.join()
        assert producer.exitcode == 0

    if __name__ == "__main__":
        from devsafe._ipc._regions import sweep

        context = multiprocessing.get_context("METHOD")
        for make in context.Queue, context.SimpleQueue:
            queue = make()
            finished(queue.put)
            sweep()
            assert [queue.get().open()[0] for _ in range(3)] == [0, 1, 2]
            assert eventually(lambda: not files())

        # A pipe that is still unread when the program ends.
        ours, theirs = context.Pipe()
        finished(theirs.send)
        assert ours.recv().open()[0] == 0 and files()
"""


@pytest.mark.parametrize("method", [pytest.param("fork", marks=posix), "spawn"])
def test_queued_parcels_outlive_their_producer_and_leak_nothing(tmp_path, method):
    run_script(
        tmp_path, QUEUED.replace("METHOD", method), cwd=tmp_path, env={"DEVSAFE_SHM_DIR": str(tmp_path)}
    )
    assert receivers.eventually(lambda: not list(tmp_path.glob("*devsafe-*")))


def test_a_parcel_whose_memory_is_gone():
    parcel = receivers.make(SIZE, "cpu", "host")
    message = pickle.dumps(parcel)
    parcel.close()
    parcel = pickle.loads(message)
    with pytest.raises(PeerGoneError, match="sender has exited"):
        parcel.open()
    assert isinstance(read(pickle.loads(pickle.dumps(parcel))), PeerGoneError)


def test_the_next_sender_sweeps_what_a_killed_one_left():
    """vllm#51579"""
    from devsafe._ipc._regions import folder

    alive = receivers.make(SIZE, "cpu", "host")
    with running(receivers.send_and_wait, SIZE, "cpu", "host", pipe_first=True) as (_, pipe):
        message = pipe.recv_bytes()
        left = [name for name in os.listdir(folder()) if name.encode() in message and ".ticket-" in name]
    with running(receivers.send_and_wait, SIZE, "cpu", "host", pipe_first=True) as (sender, pipe):
        pipe.recv()
        pipe.send("exit")
        sender.join()
    assert len(left) == 1
    assert left[0] not in os.listdir(folder())
    assert isinstance(read(pickle.loads(message)), PeerGoneError)
    assert len(own_files()) == 1
    assert read(alive) == EXPECTED


@pytest.mark.parametrize("receiver", [read, repr, None])
def test_nothing_accumulates_over_100_rounds(pool, receiver):
    """verl#6958, whether the parcel is opened, only received, or never sent."""
    for _ in range(100):
        parcel = receivers.make(3000, "cpu", "host")
        if receiver:
            pool.apply(receiver, (parcel,))
        assert len(own_files()) <= 3
    del parcel
    pool.apply(int)
    assert receivers.eventually(lambda: not own_files())


@posix
def test_descriptors_grow_with_neither_tensors_nor_parcels(pool):
    """HandyRL#121"""
    pool.apply(read, (receivers.make(SIZE, "cpu", "host"),))
    before = receivers.descriptors()
    held = [share({index: torch.ones(2) for index in range(2000)}, transport="host")]
    held += pool.starmap(receivers.make, [(3000, "cpu", "host")] * 200)
    assert len(pool.apply(read, (held[0],))) == 2000
    assert {parcel.transport for parcel in held} == {"host"}
    assert receivers.descriptors() <= before


def test_close_cancels_what_has_not_arrived():
    parcel = receivers.make(SIZE, "cpu", "host")
    arrived, lost = pickle.loads(pickle.dumps(parcel)), pickle.dumps(parcel)
    parcel.close()
    assert not own_files()
    assert read(arrived) == EXPECTED
    assert isinstance(read(pickle.loads(lost)), PeerGoneError)
    with pytest.raises(PeerGoneError, match="closed"):
        parcel.open()


@posix
def test_too_little_shared_memory(tmp_path):
    """pytorch#5247. The limit on file sizes stands for a small /dev/shm."""
    source = """
        import os, resource, pytest, torch, devsafe
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        x = torch.ones(2**20)
        with pytest.raises(devsafe.SharedMemoryError, match="4,19.* bytes .* needed and .* free"):
            devsafe.share(x, transport="host")
        parcel = devsafe.share(x)
        assert parcel.transport == "copy" and parcel.open().equal(x)
        assert sum(name.startswith("devsafe-") for name in os.listdir()) == 1
    """
    run_script(tmp_path, source, cwd=tmp_path, env={"DEVSAFE_SHM_DIR": str(tmp_path)})


@posix
def test_a_forked_child_does_not_release_its_parents_parcel(tmp_path):
    source = """
        import multiprocessing, pickle, torch, devsafe
        from multiprocessing.reduction import ForkingPickler

        def child():
            assert parcels.pop().open().sum() == 9000
            assert devsafe.share(torch.ones(9000), transport="host").transport == "host"

        parcels = [devsafe.share(torch.ones(9000), transport="host")]
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert pickle.loads(ForkingPickler.dumps(parcels[0])).transport == "host"
    """
    run_script(tmp_path, source, env={"DEVSAFE_SHM_DIR": str(tmp_path)})
    assert not list(tmp_path.glob("*devsafe-*"))


@dataclasses.dataclass(frozen=True)
class Step:
    x: torch.Tensor
    note: str


@tensorclass
class Sample:
    x: torch.Tensor


def test_containers_ties_and_cycles():
    x = torch.arange(3.0)
    x.label = "kept"
    batch = {
        "x": x,
        "step": Step(x, "a"),
        "queue": collections.deque([np.ones(2)], 4),
        "empty": torch.ones(0, 3),
    }
    batch["self"] = batch
    opened = round_trip(batch)
    assert opened["self"] is opened
    assert opened["step"].x is opened["x"]
    assert (opened["x"].tolist(), opened["x"].label, opened["step"].note) == ([0, 1, 2], "kept", "a")
    assert (opened["queue"].maxlen, opened["queue"][0].tolist()) == (4, [1, 1])
    assert opened["empty"].shape == (0, 3)


def test_tied_weights_travel_once_and_stay_tied():
    model = torch.nn.Sequential(torch.nn.Embedding(500, 50), torch.nn.Linear(50, 500, bias=False))
    model[1].weight = model[0].weight
    assert len(pickle.dumps(share(model.state_dict(), transport="copy"))) < 1.1 * model[0].weight.nbytes
    state, copy = round_trip(model.state_dict()), round_trip(model)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert copy[0].weight is copy[1].weight
    assert (type(copy[0].weight), copy[0].weight.requires_grad) == (torch.nn.Parameter, True)
    assert copy[0].weight.equal(model[0].weight)


def test_empty_tensors_stay_distinct():
    empty = torch.zeros(0)
    first, second, again = round_trip([empty, torch.zeros(0), empty])
    first.resize_(2).fill_(1)
    second.resize_(2).fill_(2)
    assert (first.tolist(), second.tolist(), again is first) == ([1, 1], [2, 2], True)


def test_open_places_the_tensors_that_an_object_serialises_by_itself():
    generator = torch.Generator().manual_seed(3)
    batch = [receivers.SavesItself(TensorDict(x=torch.ones(2), device="cpu")), generator]
    hidden, copy = round_trip(batch, "meta")
    assert hidden.batch["x"].is_meta and hidden.batch.device.type == "meta"
    assert torch.rand(2, generator=copy).equal(torch.rand(2, generator=generator))


def test_closing_held_parcels_does_not_list_them_all_each_time(monkeypatch):
    parcels, listed, listdir = [receivers.make(10, "cpu", "host") for _ in range(200)], [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(names := listdir(path)) or names)
    for parcel in parcels:
        ForkingPickler.dumps(parcel)
        parcel.close()
    assert len(listed) <= len(parcels) and not own_files()


def test_a_view_neither_sends_nor_keeps_the_rest():
    parcel = share([torch.ones(10**6)[:2], torch.ones(1000)], transport="copy")
    assert len(pickle.dumps(parcel)) < 6000
    assert parcel.open()[0].untyped_storage().nbytes() == 8


def test_a_snapshot_has_no_history():
    leaf = torch.ones(2, requires_grad=True)
    opened = round_trip([leaf, leaf * 2])
    assert [(x.requires_grad, x.grad_fn) for x in opened] == [(True, None), (False, None)]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_special_tensors():
    rows = [torch.ones(1), torch.arange(2.0)]
    sparse = [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]
    nested = [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged)]
    z = torch.tensor([1 + 2j])
    opened = round_trip({"sparse": sparse, "nested": nested, "z": [z, z.conj()], "meta": z.to("meta")})
    assert [(x.layout, x.to_dense().tolist()) for x in opened["sparse"]] == [
        (x.layout, [[1, 0], [0, 1]]) for x in sparse
    ]
    assert [[row.tolist() for row in x.unbind()] for x in opened["nested"]] == [[[1], [0, 1]]] * 2
    assert [x.item() for x in opened["z"]] == [1 + 2j, 1 - 2j]
    assert opened["meta"].is_meta


class Tagged(torch.Tensor):
    pass


def test_a_subclass_keeps_its_type_and_attributes():
    x = torch.ones(2).as_subclass(Tagged)
    x.tag = "kept"
    opened = round_trip(x)
    assert (type(opened), opened.tag, opened.tolist()) == (Tagged, "kept", [1, 1])


def test_open_on_another_device_updates_what_records_a_device():
    entries = TensorDict(x=torch.ones(2), inner={"y": torch.ones(2)}, batch_size=[2], device="cpu")
    entries.set_non_tensor("ragged", [torch.ones(1), torch.ones(2)])
    flat = TensorDict(x=torch.ones(2), batch_size=[2], device="cpu").consolidate(metadata=True)
    batch = [entries.lock_(), flat, Sample(x=torch.ones(2), device="cpu"), pack_sequence([torch.ones(2)])]
    opened = round_trip(batch, "meta")
    check_device(opened, "meta")
    assert [part.device.type for part in (*opened[:3], opened[0]["inner"])] == ["meta"] * 4
    assert (opened[0].is_locked, opened[3].batch_sizes.tolist()) == (True, [1, 1])


DTYPES = [torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex128]


@st.composite
def tensors(draw):
    shape, dtype = draw(st.lists(st.integers(0, 4), max_size=3)), draw(st.sampled_from(DTYPES))
    tensor = torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


@given(st.lists(tensors(), max_size=6), st.sampled_from(["host", "copy"]))
def test_any_tensors_arrive_exactly(batch, transport):
    for before, after in zip(batch, round_trip(batch, transport=transport), strict=True):
        assert (after.dtype, after.shape, after.tolist()) == (before.dtype, before.shape, before.tolist())
        assert after.stride() == before.clone().stride() or before.is_contiguous()


def test_the_variable_overrides_auto_only(monkeypatch):
    monkeypatch.setenv("DEVSAFE_TRANSPORT", "host")
    assert (share(1).transport, share(1, transport="copy").transport) == ("host", "copy")
    monkeypatch.setenv("DEVSAFE_TRANSPORT", "shm")
    with pytest.raises(ValueError, match=r"DEVSAFE_TRANSPORT.*'shm'"):
        share(1)


def test_bad_input_fails_in_share_and_leaves_nothing():
    with pytest.raises(ValueError, match=r"transport.*'nccl'"):
        share(1, transport="nccl")
    with pytest.raises(DevsafeError, match="lock"):
        share([torch.ones(SIZE), threading.Lock()])
    freed = torch.nn.Parameter(torch.ones(SIZE))
    for nbytes in 8, 0:
        freed.untyped_storage().resize_(nbytes)
        with pytest.raises(DevsafeError, match=r"layers\[0\].*freed"):
            share({"layers": [freed]})
    with pytest.raises(DevsafeError, match="needs 4,000,000,000,000,"):
        share(torch.zeros(1).expand(10**15))
    assert not own_files()


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can give a file away")
def test_a_file_of_another_user_is_never_unpickled():
    parcel = receivers.make(SIZE, "cpu", "host")
    message = pickle.dumps(parcel)
    (name,) = re.findall(rb"/[\w/@.-]+ticket-\w{16}", message)
    os.chown(name, 65534, 65534)
    with pytest.raises(DevsafeError, match="belongs to another user"):
        pickle.loads(message).open()


def test_a_parcel_of_another_format_is_refused_on_open():
    make, _, (version, *rest) = share(1).__reduce__()
    parcel = make()
    parcel.__setstate__((version + 1, *rest))
    with pytest.raises(DevsafeError, match="same devsafe on both sides"):
        parcel.open()
