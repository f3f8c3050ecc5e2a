"""What the senders of test_share_oracle.py run. They start quickly, since this imports little."""

import collections
import io
import os
import pickle
import signal
import sys
from multiprocessing.connection import Client
from types import SimpleNamespace

import torch

from devsafe import share


def snapshot(pickled):
    """It comes as bytes, or torch would put its tensors in shared memory. They are spoilt once they are shared."""
    batch = torch.load(io.BytesIO(pickled), weights_only=False)
    parcel = share(batch)
    spoil(batch)
    return parcel


def spoil(value):
    if isinstance(value, torch.Tensor):
        value.copy_(torch.ones(()))
    elif isinstance(value, SimpleNamespace | dict):
        spoil(list(getattr(value, "__dict__", value).values()))
    elif isinstance(value, list | tuple | collections.deque):
        for item in value:
            spoil(item)


def send(carrier, end, pickled, ending):
    parcel = snapshot(pickled)
    if carrier == "queue":
        end.put(parcel)
        end.close()
        end.join_thread()
    elif carrier == "pipe":
        end.send(parcel)
    elif carrier == "connection":
        Client(end).send(parcel)
    else:
        end.write_bytes(pickle.dumps(parcel))
    if ending == "closes the parcel":
        parcel.close()
    elif ending == "raises":
        sys.stderr = None
        raise RuntimeError
    elif ending == "skips its exit handlers":
        os._exit(0)
    elif ending.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, ending))


def first_snapshot(rows):
    return snapshot(rows[0])
