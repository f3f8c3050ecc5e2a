"""A default parcel against a deep copy, over every carrier, and however its sender ends."""

import collections
import copy
import io
import itertools
import os
import pickle
from multiprocessing.connection import Listener
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from devsafe import share
from tests.library.sharing.senders import first_snapshot, send, snapshot
from tests.library.sharing.test_share import tensors
from tests.library.weights.peers import CONTEXT, posix, start
from tests.processes import run_script

BATCHES = st.recursive(
    tensors() | st.integers() | st.text(max_size=2) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=1), inner, max_size=3)
        | st.builds(lambda x: (x, x), inner)
        | st.builds(lambda x: SimpleNamespace(x=x), inner)
        | st.builds(collections.deque, st.lists(inner, max_size=2))
    ),
    max_leaves=6,
)


def described(value, seen):
    """Types, values, and which tensors are one object."""
    if isinstance(value, torch.Tensor):
        return seen.setdefault(id(value), len(seen)), value.dtype, value.shape, value.tolist()
    if isinstance(value, SimpleNamespace):
        return "namespace", described(vars(value), seen)
    if isinstance(value, dict):
        return {key: described(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [described(item, seen) for item in value]
    return value


def as_bytes(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    return file.getvalue()


ENDINGS = ["returns", "closes the parcel", "raises", "skips its exit handlers", "SIGTERM", "SIGKILL"]


@posix
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("carrier", ["queue", "pipe", "connection", "file"])
def test_a_parcel_opens_after_its_sender_has_ended(carrier, ending, tmp_path, shm_folder):
    @settings(max_examples=4)
    @given(BATCHES)
    def check(batch):
        queue, (ours, theirs), file = CONTEXT.Queue(), CONTEXT.Pipe(), tmp_path / "parcel"
        with Listener() as listener:
            end, receive = {
                "queue": (queue, queue.get),
                "pipe": (theirs, ours.recv),
                "connection": (listener.address, lambda: listener.accept().recv()),
                "file": (file, lambda: pickle.loads(file.read_bytes())),
            }[carrier]
            start(send, carrier, end, as_bytes(batch), ending).join()
            assert not os.listdir(shm_folder)
            assert described(receive().open(), {}) == described(copy.deepcopy(batch), {})

    check()


@settings(max_examples=3)
@given(st.lists(BATCHES, min_size=3, max_size=3))
@pytest.mark.parametrize("carrier", ["pool", "DataLoader"])
def test_parcels_from_workers_that_have_been_shut_down(carrier, batches):
    jobs = list(map(as_bytes, batches))
    if carrier == "pool":
        with CONTEXT.Pool(1, maxtasksperchild=1) as pool:
            parcels = pool.map(snapshot, jobs, chunksize=1)
    else:
        options = {"num_workers": 1, "multiprocessing_context": CONTEXT, "collate_fn": first_snapshot}
        parcels = list(itertools.islice(torch.utils.data.DataLoader(jobs * 2, **options), 3))
    assert described([parcel.open() for parcel in parcels], {}) == described(
        list(map(copy.deepcopy, batches)), {}
    )


@posix
def test_a_fork_during_another_threads_first_use_inherits_no_import_lock(tmp_path):
    source = """
        import os, pickle, signal, sys, threading, time, torch, devsafe

        class Slowly:
            def find_spec(self, name, *_):
                if name == "devsafe._sharing._snapshot" and os.getpid() == parent:
                    importing.set()
                    time.sleep(0.5)

        parent, importing = os.getpid(), threading.Event()
        sys.meta_path.insert(0, Slowly())
        threading.Thread(target=pickle.loads, args=(MESSAGE,)).start()
        assert importing.wait(60)
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(devsafe.share(0).open())
        assert os.wait()[1] == 0
    """
    run_script(tmp_path, source.replace("MESSAGE", repr(pickle.dumps(share(1)))), fresh=True)
