"""Finds out that a wait will never end: a rank has exited, or the ranks are waiting for each other.

A process that has waited for a while leaves a note in the store of each of its groups. The note says what it is
waiting for, how many calls it has launched in each lane, and which waits stand behind its own.
"""

import contextlib
import json
import os
import socket
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from devsafe.sim.nccl.lane import Lane


class Member(Protocol):
    """This process as one rank of a group."""

    store: Any
    rank: int
    lanes: dict[tuple[str, int], Lane]


def introduce(member: Member) -> None:
    """Let the other ranks see whether this process is still there."""
    with contextlib.suppress(RuntimeError):  # the rank that serves the store may be done already
        member.store.set(f"process {member.rank}", f"{_pid_space()} {os.getpid()}")


class Stall:
    """The wait of this process for the first call in `lane`."""

    def __init__(self, member: Member, lane: Lane, memberships: Iterable[Member]) -> None:
        self._member, self._lane, self._memberships = member, lane, list(memberships)
        self.transfer = lane.queue[0]
        self._id = uuid.uuid4().hex  # of this wait, so that an old note cannot close a circle
        self._verdict: str | None = None

    def verdict(self) -> str | None:
        """Why the wait will never end, if that is known by now. Ask again from time to time."""
        text = f"process {os.getpid()}, rank {self._member.rank} of its group: {self.transfer.header.text}"
        behind: dict[str, str] = {}
        try:
            for rank in set(self._lane.members) - {self._member.rank}:
                # In this order, since a rank may leave its verdict and exit between the two.
                exited, note = self._has_exited(rank), self._read(f"note {rank}")
                if exited and not (note and note["verdict"]):
                    return f"NCCL error: rank {rank} has exited without joining {self.transfer.header.text}."
                if exited:
                    self._verdict = note["verdict"]
                if note and note["launched"].get(self._lane.name, 0) < self.transfer.serial:
                    self._verdict = self._verdict or note["verdict"]
                    behind |= note["waits"]
            if self._id in behind:
                self._verdict = _deadlock(behind.values())
            self._publish({**behind, self._id: text})
        except RuntimeError:
            return self._verdict or f"NCCL error: the rank that serves the store has exited, during {text}."
        return self._verdict

    def end(self) -> None:
        """A verdict stays, for the ranks that have yet to learn of it."""
        if not self._verdict:
            with contextlib.suppress(RuntimeError):
                for member in self._memberships:
                    member.store.set(f"note {member.rank}", "null")

    def _publish(self, waits: dict[str, str]) -> None:
        for member in self._memberships:
            launched = {lane.name: lane.launched for lane in member.lanes.values()}
            note = {"waits": waits, "launched": launched, "verdict": self._verdict}
            member.store.set(f"note {member.rank}", json.dumps(note))

    def _read(self, key: str) -> Any:
        store = self._member.store
        return json.loads(store.get(key)) if store.check([key]) else None

    def _has_exited(self, rank: int) -> bool:
        store, key = self._member.store, f"process {rank}"
        if self._lane.is_connected or not store.check([key]):
            return False  # gloo notices by itself
        space, _, pid = store.get(key).decode().rpartition(" ")
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            state = "gone"
        return space == _pid_space() and state in ("gone", "Z")


def _pid_space() -> str:
    return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"


def _deadlock(waits: Iterable[str]) -> str:
    return "\n".join(
        [
            "Mismatched collectives: each of these ranks waits for a call that another has not made. "
            "On real GPUs NCCL would hang.",
            *(f"  {text}" for text in sorted(waits)),
            "Every rank must make the same collectives, in the same order across all its groups.",
        ]
    )
