"""The machine that all processes of a run share: its GPUs, and who holds how much of each."""

import ctypes
import dataclasses
import fcntl
import json
import mmap
import os
import re
import struct
import sys
import uuid
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

from devsafe._tools import inherit

VARIABLE = "DEVSAFE_SIM"
BACKENDS = ("cuda", "npu", "mps")
PLATFORMS = ("linux", "wsl2", "container")
MAX_CARDS = 16
SLOTS = 256  # processes that use the GPUs at one time
COUNTERS = ("uploads", "downloads", "peer_copies", "waits", "contexts")
_BLOCK = 512  # the least that a GPU hands out
_TABLES = ("held", *COUNTERS)
_FLOCK = struct.Struct("hhqqi4x")
_SIZE = 8 * (len(_TABLES) * MAX_CARDS * SLOTS + MAX_CARDS)


def parse_size(size: int | str, name: str = "memory") -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size), re.IGNORECASE)
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if nbytes := int(float(number) * (1024 if binary else 1000) ** power):
            return nbytes
    raise ValueError(
        f'{name} is {size!r}. Give a positive size, such as "16GiB", "500MB" or a number of bytes.'
    )


def memory_file(name: str) -> int:
    """A file that vanishes with its last descriptor. conda's Python is built without os.memfd_create."""
    close_on_exec = 1
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


@dataclass(frozen=True)
class Spec:
    backend: str
    devices: int
    memory: int
    platform: str
    peer_access: bool
    late: float
    seed: int
    context: int = 0

    @classmethod
    def of(
        cls,
        backend: str = "cuda",
        devices: int = 2,
        memory: int | str = "16GiB",
        platform: str = "linux",
        peer_access: bool = True,
        late: float = 1.0,
        seed: int = 0,
        context: int | str = 0,
    ) -> "Spec":
        if sys.platform != "linux":
            raise RuntimeError(
                "The simulator runs on Linux only. Use WSL2, a container or a virtual machine."
            )
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}. Choose one of {', '.join(BACKENDS)}.")
        if platform not in PLATFORMS:
            raise ValueError(f"platform is {platform!r}. Choose one of {', '.join(PLATFORMS)}.")
        if not isinstance(devices, int) or not 1 <= devices <= MAX_CARDS:
            raise ValueError(f"devices is {devices!r}. Give a whole number from 1 to {MAX_CARDS}.")
        if not 0 <= late <= 1:
            raise ValueError(f"late is {late!r}. Give the share of work that finishes late, from 0 to 1.")
        devices = 1 if backend == "mps" else devices
        context = 0 if context in (0, "0") else parse_size(context, "context")
        return cls(
            backend, devices, parse_size(memory), platform, bool(peer_access), float(late), seed, context
        )

    @property
    def max_pinned(self) -> int:
        """The most host memory that one process may pin."""
        return 512 * 2**20 if self.platform == "wsl2" else 2**63 - 1

    def uuid(self, card: int) -> str:
        # Stable between runs, and different for machines that behave differently, as with real hardware.
        return str(
            uuid.uuid5(uuid.NAMESPACE_OID, f"{self.backend} {self.platform} {self.peer_access} {card}")
        )


@dataclass(frozen=True)
class CardStats:
    """One simulated GPU, summed over every process of the run. `stats()` gives these.

    Attributes:
        uuid: its identity.
        capacity: its memory, in bytes.
        bytes: the memory in use, as `nvidia-smi` would show it, so with each process's cache.
        peak_bytes: the most that was in use. It is at least 512 once the GPU has had a context.
        uploads: the number of copies to it from the host.
        downloads: the number of copies from it to the host.
        peer_copies: the number of copies from it to another GPU.
        waits: how often the host has waited for it.
        contexts: how many contexts were made on it: one by each process that has used it.

    Example:
        >>> import devsafe.sim
        >>> devsafe.sim.stats()[0].capacity // 2**30
        16
    """

    uuid: str
    capacity: int
    bytes: int
    peak_bytes: int
    uploads: int
    downloads: int
    peer_copies: int
    waits: int
    contexts: int = 0

    @property
    def copies(self) -> int:
        """The sum of `uploads`, `downloads` and `peer_copies`."""
        return self.uploads + self.downloads + self.peer_copies


class Machine:
    """A table in an anonymous file, which the kernel frees with the last process that holds it.

    A process owns one slot of the table while it holds a lock on that slot's byte. The kernel drops the lock
    when the process dies, and from then on its memory is not counted.
    """

    def __init__(self, spec: Spec, token: str, fd: int, holders: list[str]) -> None:
        self.spec, self.token, self.fd, self.holders = spec, token, fd, holders
        self.slot: int | None = None
        words = memoryview(mmap.mmap(fd, _SIZE)).cast("q")
        step = MAX_CARDS * SLOTS
        self.tables = {name: words[i * step : (i + 1) * step] for i, name in enumerate(_TABLES)}
        self.peaks = words[-MAX_CARDS:]

    @classmethod
    def create(cls, spec: Spec) -> "Machine":
        token = f"devsafe-sim-{uuid.uuid4().hex}"
        fd = memory_file(token)
        os.ftruncate(fd, _SIZE)
        return cls(spec, token, fd, [])

    @classmethod
    def inherited(cls, env: Mapping[str, str]) -> "Machine | None":
        if not env.get(VARIABLE):
            return None
        notice = json.loads(env[VARIABLE])
        spec = Spec(**notice["spec"])
        for holder in notice["holders"]:
            if (fd := open_anonymous(holder, notice["token"])) is not None:
                return cls(spec, notice["token"], fd, notice["holders"])
        return cls.create(spec)  # this process has outlived all its ancestors

    def advertise(self, env: MutableMapping[str, str]) -> None:
        """Make processes that start with `env` join this machine."""
        holders = [*self.holders, f"/proc/{os.getpid()}/fd/{self.fd}"]
        notice = {"format": 1, "spec": dataclasses.asdict(self.spec), "token": self.token, "holders": holders}
        env[VARIABLE] = json.dumps(notice)
        inherit.register(env, "devsafe.sim:_join", first=True)

    def claim_slot(self) -> int:
        for slot in range(SLOTS):
            try:
                fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
            except OSError:
                continue
            for card in range(MAX_CARDS):
                self.tables["held"][card * SLOTS + slot] = 0
            self.slot = slot
            return slot
        raise RuntimeError(f"The simulator serves at most {SLOTS} processes at a time. End some of them.")

    def count(self, counter: str, card: int) -> None:
        assert self.slot is not None
        self.tables[counter][card * SLOTS + self.slot] += 1

    def _row(self, table: str, card: int) -> memoryview:
        return self.tables[table][card * SLOTS : (card + 1) * SLOTS]

    def _alive(self, slot: int) -> bool:
        answer = fcntl.fcntl(self.fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, slot, 1, 0))
        return slot == self.slot or _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK

    def used(self, card: int) -> int:
        return sum(
            nbytes for slot, nbytes in enumerate(self._row("held", card)) if nbytes and self._alive(slot)
        )

    def stats(self, card: int) -> CardStats:
        counts = [sum(self._row(counter, card)) for counter in COUNTERS]
        # A context is never free. Even with no size given, a GPU that has had one does not look untouched.
        peak = max(self.peaks[card], _BLOCK if sum(self._row("contexts", card)) else 0)
        return CardStats(self.spec.uuid(card), self.spec.memory, self.used(card), peak, *counts)


def open_anonymous(path: str, token: str) -> int | None:
    """Open another process's anonymous file. The name is checked first, because process ids are reused."""
    try:
        return os.open(path, os.O_RDWR) if token in os.readlink(path) else None
    except OSError:
        return None
