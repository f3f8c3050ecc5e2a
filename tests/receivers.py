"""What the tests of `share` run in other processes. Nothing here sets anything up."""

import contextlib
import io
import multiprocessing
import os
import time
import warnings

import torch

import devsafe
from tests.processes import CONTEXT


class SavesItself:
    """As verl's DataProto does."""

    def __init__(self, batch):
        self.batch = batch

    def __getstate__(self):
        torch.save(self.batch, file := io.BytesIO())
        return file.getvalue()

    def __setstate__(self, state):
        self.batch = torch.load(io.BytesIO(state), weights_only=False)


def describe(batch):
    return {key: (str(tensor.device), tensor.tolist()) for key, tensor in batch.items()}


def read(parcel, device=None):
    try:
        return describe(parcel.open(device))
    except devsafe.DevsafeError as error:
        return error


def read_and_spoil(parcel):
    batch = parcel.open()
    found = describe(batch)
    for tensor in batch.values():
        tensor.zero_()
    return found


def pass_on(parcel):
    return parcel


def make(size, device="cpu", transport="auto"):
    return devsafe.share({"x": torch.arange(size, dtype=torch.float32, device=device)}, transport=transport)


def reply_to(parcel, pipe):
    pipe.send(read(parcel))


def serve(queue, pipe):
    for parcel in iter(queue.get, None):
        pipe.send(read(parcel))


def read_under(mask, parcels, pipe):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    for parcel in parcels:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                x = parcel.open()["x"]
                words = [
                    x.device,
                    devsafe.device_id(x.device),
                    int(x.sum()),
                    *(item.message for item in caught),
                ]
            except devsafe.DevsafeError as error:
                words = [type(error).__name__, error]
        pipe.send(" ".join(map(str, words)))


def send_and_wait(pipe, *arguments):
    pipe.send(make(*arguments))
    pipe.recv()


def receive_and_wait(pipe):
    parcel = pipe.recv()
    pipe.send(parcel.transport)
    pipe.recv()


@contextlib.contextmanager
def running(target, *arguments, pipe_first=False, probes=False):
    """Start `target` with one end of a pipe, and give the process and the other end.

    One that `probes` for IPC is spawned, so that the probe's two processes can come from notebooks/fork_server.
    """
    context = multiprocessing.get_context("spawn") if probes else CONTEXT
    ours, theirs = CONTEXT.Pipe()
    arguments = (theirs, *arguments) if pipe_first else (*arguments, theirs)
    process = context.Process(target=target, args=arguments)
    process.start()
    theirs.close()
    try:
        yield process, ours
    finally:
        process.kill()
        process.join()
        ours.close()


def by_every_route(new_parcel, pool):
    """What receivers read. On no route does the sender keep its parcel."""
    found = {"pool": pool.apply(read, (new_parcel(),))}
    queue = CONTEXT.Queue()
    with running(serve, queue) as (_, pipe):
        queue.put(new_parcel())
        found["queue"] = pipe.recv()
    with running(reply_to, new_parcel()) as (_, pipe):
        found["argument"] = pipe.recv()
    ours, theirs = CONTEXT.Pipe()
    reading = pool.apply_async(read_from, (theirs,))  # First, since a pipe holds only 8 KiB outside Linux.
    ours.send(new_parcel())
    found["pipe"] = reading.get()
    return found


def read_from(pipe):
    return read(pipe.recv())


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def own_files():
    """The parcel files of this process."""
    from devsafe._ipc import _tickets

    return _tickets._own_region().parts()


def descriptors():
    return len(os.listdir("/dev/fd"))


def total(parcel):
    return parcel.open()["x"].sum().item()
