"""Run by test_numpy_views.py, on the simulator."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from devsafe.sanitizer import sanitize

READS = {
    "method": lambda a: a.sum(),
    "function": np.mean,
    "operator": lambda a: 1 + a,
    "element": lambda a: a[1, 1],
    "view of a view": lambda a: a.T[1:].reshape(-1).max(),
    "function that views": lambda a: np.moveaxis(a, 0, 1)[0].tolist(),
    "list argument": lambda a: np.concatenate([a, a]),
    "keyword": lambda a: np.clip(np.zeros(3), a_min=a, a_max=None),
    "indices": lambda a: a[[0, 1]],
    "mask": lambda a: a[np.ones((2, 3), bool)],
    "iteration": lambda a: [float(x) for row in a for x in row],
    "copy": lambda a: a.copy(),
    "deepcopy": copy.deepcopy,
    "cast": lambda a: a.astype(np.int64),
    "bytes": lambda a: a.tobytes(),
    "repr": repr,
    "str": str,
    "pickle": pickle.dumps,
    "save": lambda a: np.save(io.BytesIO(), a),
    "contains": lambda a: 3 in a,
    "a slice given to compiled code": lambda a: np.array(a[:1]),
    "a row assigned to a plain array": lambda a: np.zeros((2, 3)).__setitem__(0, a[0]),
}


def download(host):
    host.copy_(torch.arange(host.numel(), device="cuda").view(host.shape), non_blocking=True)


@pytest.mark.parametrize("taken_first", [True, False])
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_needs_the_wait_and_gives_what_a_plain_array_does(read, waits, taken_first):
    host = torch.zeros(2, 3).pin_memory()
    with sanitize(raises=False) as report:
        array = host.numpy() if taken_first else None
        download(host)
        array = array if taken_first else host.numpy()
        if waits:
            torch.cuda.synchronize()
        result = read(array)
        torch.cuda.synchronize()
    assert report.rules == (set() if waits else {"unwaited-read"})
    if waits:
        wanted = read(host.numpy())
        assert type(result) is type(wanted) and np.array_equal(result, wanted)


def test_looking_and_viewing_are_no_reads():
    with sanitize() as report:
        host = torch.zeros(2, 3).pin_memory()
        array = host.numpy()
        download(host)
        views = [
            array[0],
            array.T,
            array.reshape(-1),
            np.transpose(array),
            *np.split(array, 2),
            array.view(np.int32),
        ]
        assert len(array[0]) == 3 and host.numpy().shape == np.shape(array) == np.zeros_like(array).shape
        torch.cuda.synchronize()
        assert all(view.any() for view in views)
    assert not report.unseen


@given(basic_indices((4, 4), allow_newaxis=True), st.integers(0, 3), st.booleans())
def test_only_the_bytes_under_way_count(index, row, writes):
    under_way = np.zeros((4, 4), bool)
    under_way[row] = True
    with sanitize(raises=False) as report:
        host = torch.zeros(5, 4).pin_memory()[1:]
        array = host.numpy()
        download(host[row])
        if writes:
            array[index] = 7
        else:
            array[index].sum()
        torch.cuda.synchronize()
    rule = "early-overwrite" if writes else "unwaited-read"
    assert report.rules == ({rule} if under_way[index].any() else set())


def add(array):
    same = array
    array += 1
    assert array is same


WRITES = {
    "in place": add,
    "out": lambda a: np.add(np.ones(4), 1, out=a),
    "copyto": lambda a: np.copyto(a, 2),
    "method": lambda a: a.fill(2),
    "indices": lambda a: a.__setitem__([1], 2),
    "a plain view": lambda a: np.asarray(a).fill(2),
}


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_the_source_of_an_upload(write, waits):
    with sanitize(raises=False) as report:
        host = torch.ones(4).pin_memory()
        array = host.numpy()
        host.to("cuda", non_blocking=True)
        array.sum()
        if waits:
            torch.cuda.synchronize()
        write(array)
        torch.cuda.synchronize()
    assert report.rules == (set() if waits else {"early-overwrite"}) and host[1] == 2


@pytest.mark.parametrize("take", [lambda host: host.numpy(), np.asarray, np.from_dlpack])
def test_an_array_whose_reads_cannot_be_seen_is_listed(take):
    with sanitize() as report:
        host = torch.zeros(4).pin_memory()
        array = take(host)
        array.sum()
        download(host)
        np.array(array)
        torch.cuda.synchronize()
    assert [site.file for site in report.unseen] == [__file__]


def test_pageable_memory_gives_a_plain_array():
    with sanitize():
        assert type(torch.ones(2, device="cuda").cpu().numpy()) is np.ndarray
