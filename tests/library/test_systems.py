"""Rules of Windows and macOS that Linux lacks. Each is imposed here, on real files and processes."""

import contextlib
import json
import mmap
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from devsafe import WeightPublisher, WeightSubscriber, share
from devsafe._ipc import _remover, _system
from tests.library.weights.peers import Counted, child, held, posix, receive, step, until
from tests.processes import run_script

pytestmark = pytest.mark.usefixtures("shm_folder")
can_impose = pytest.mark.skipif(sys.platform == "darwin", reason="the rule is imposed through /proc")


def is_in_use(path, pid):
    """Whether that process has the file open or mapped, under any of its names."""
    file = os.stat(path)
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if line.split()[4] == str(file.st_ino) and "devsafe-" in line:
                return True
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(descriptor.stat(), file):
                    return True
    return False


def remove_as_windows_does():
    """For good, so only a test's children call this. Their siblings count as other users of a file."""
    if sys.platform == "win32":
        return
    unlink = os.unlink

    def refusing(path):
        if any(is_in_use(path, process.pid) for process in psutil.Process().parent().children()):
            raise PermissionError(13, "The process cannot access the file", path)
        unlink(path)

    os.unlink = refusing


def large_files(folder):
    found = []
    for file in Path(folder).iterdir():
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_size > 2**16:
                found.append(file.name)
    return found


def send_parcels(pipe):
    remove_as_windows_does()
    for _ in range(40):
        share(torch.ones(2**16), transport="host")
        assert not large_files(os.environ["DEVSAFE_SHM_DIR"])
    parcel = share(torch.ones(2**16), transport="host")
    while pipe.recv() == "send":
        pipe.send(parcel)
    del parcel
    pipe.send("dropped")
    pipe.recv()


def hold_parcel(pipe):
    remove_as_windows_does()
    parcel = pickle.loads(pipe.recv_bytes())
    while True:
        pipe.send(parcel.open().sum().item())
        pipe.recv()


@can_impose
def test_on_windows_a_dropped_parcel_leaves_the_disk_whatever_its_receivers_do(shm_folder):
    with (
        child(send_parcels) as (_, sender),
        child(hold_parcel) as (killed, first),
        child(hold_parcel) as (_, second),
    ):
        for receiver in first, second:
            sender.send("send")
            receiver.send_bytes(sender.recv_bytes())
            assert receive(receiver) == 2**16
        killed.kill()
        sender.send("drop")
        assert receive(sender) == "dropped" and not large_files(shm_folder)
        second.send("again")
        assert receive(second) == 2**16


def publish_once(pipe):
    remove_as_windows_does()
    model = Counted()
    with WeightPublisher(model, name="policy") as publisher:
        step(publisher, model)
        pipe.recv()
    pipe.send("closed")
    pipe.recv()


def pull_once(pipe):
    remove_as_windows_does()
    with WeightSubscriber("policy", Counted(), timeout=60) as subscriber:
        pipe.send(subscriber.pull(60))
        pipe.recv()
    pipe.send("closed")
    pipe.recv()


@can_impose
@pytest.mark.parametrize("first_to_exit", ["publisher", "subscriber"])
def test_on_windows_the_last_process_to_let_go_of_the_weights_removes_them(shm_folder, first_to_exit):
    with child(publish_once) as (publisher, to_publisher), child(pull_once) as (subscriber, pipe):
        assert receive(pipe) == 1
        to_publisher.send("close")
        assert receive(to_publisher) == "closed"
        if first_to_exit == "publisher":
            publisher.kill()
            publisher.join()
            pipe.send("close")
            assert receive(pipe) == "closed"
        else:
            subscriber.kill()
        until(lambda: not os.listdir(shm_folder))


@can_impose
def test_on_windows_what_is_still_open_at_exit_is_removed_afterwards(tmp_path, shm_folder):
    source = """
        import os, sys, torch, devsafe
        from tests.library.test_systems import is_in_use

        def refusing(path, unlink=os.unlink):
            if is_in_use(path, os.getpid()):
                raise PermissionError(13, "The process cannot access the file", path)
            unlink(path)

        if sys.platform != "win32":
            os.unlink = refusing
        publisher = devsafe.WeightPublisher({"w": torch.ones(2**16)})
        publisher.publish()
        subscriber = devsafe.WeightSubscriber(publisher.name, {"w": torch.ones(2**16)}, copy=False)
        subscriber.pull()
        parcel = devsafe.share(torch.ones(2**16), transport="host")
    """
    assert run_script(tmp_path, source, fresh=True).stderr == ""
    until(lambda: not os.listdir(shm_folder))


@posix
def test_the_remover_keeps_trying_after_its_parent_has_gone(tmp_path):
    stubborn = tmp_path / "é"
    stubborn.mkdir()  # unlink refuses a folder.
    with subprocess.Popen([sys.executable, _remover.__file__], stdin=subprocess.PIPE, text=True) as remover:
        print(json.dumps(str(stubborn)), file=remover.stdin)
        remover.stdin.close()
        with pytest.raises(subprocess.TimeoutExpired):
            remover.wait(0.5)
        remover.send_signal(signal.SIGSTOP)
        os.waitpid(remover.pid, os.WUNTRACED)
        stubborn.rmdir(), stubborn.touch()
        remover.send_signal(signal.SIGCONT)
    assert not stubborn.exists()


@posix
def test_on_macos_weights_that_are_pointed_at_survive_the_removal_of_their_files(shm_folder, monkeypatch):
    """There is no /proc through which to open a removed file again."""
    monkeypatch.setattr(_system, "reopen", lambda file, path: _system.open_file(path))
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=False)
        step(publisher, source)
        for file in shm_folder.iterdir():
            file.unlink()
        assert subscriber.pull() == 1
        for _ in range(3):
            step(publisher, source)
        assert held(target) == 1


def test_on_macos_a_pull_maps_nothing_since_each_mapping_flushes_the_disk(monkeypatch):
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        monkeypatch.delattr(mmap, "mmap")
        step(publisher, source)
        assert subscriber.pull() == held(target) == 1


@posix
def test_on_macos_the_files_stay_out_of_the_folder_that_is_emptied_by_age(tmp_path, monkeypatch):
    monkeypatch.delenv("DEVSAFE_SHM_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "darwin")
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        step(publisher, source)
        assert subscriber.pull() == held(target) == 1
        assert len(large_files(tmp_path / "Library/Caches/devsafe")) == 2
