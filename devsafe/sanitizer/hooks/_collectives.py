"""What a collective reads and writes, on which stream, and what the ranks must agree on."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from devsafe.sanitizer.hooks import _effects, _private
from devsafe.sanitizer.hooks._groups import HOST_BACKENDS, Group
from devsafe.sanitizer.hooks._operators import Operator, is_dense, tensors_in
from devsafe.sanitizer.hooks._tracker import HOST, Card, Tracker, region
from devsafe.sanitizer.report._sites import Place, here, site
from devsafe.sanitizer.rules._ledger import Call, Ledger
from devsafe.sanitizer.rules._order import Stream, unordered

_STAND_INS = (None, "fake", "threaded")


class _Thread(threading.local):
    # Set while Python calls a process group, to collect what its Work will stand for. A collective that C++ starts,
    # as DDP does, is also waited for in C++, where nothing can be seen. So it counts as a blocking one.
    handle: Stream | None = None


caller = _Thread()


@dataclass
class Launch:
    """One call. A functional collective returns new tensors, and is waited for by `wait_tensor`."""

    kind: str
    given: dict[str, Any]
    group: Group
    card: Card
    on_host: bool
    functional: bool
    place: Place
    ledger: Ledger | None = None

    def tensors(self, *prefixes: str) -> list[torch.Tensor]:
        return list(tensors_in([value for name, value in self.given.items() if name.startswith(prefixes)]))

    @property
    def root(self) -> int | None:
        return self.given.get("root_rank", self.given.get("src"))

    @property
    def peer(self) -> int | None:
        return self.given.get("dst", self.given.get("src", -1)) if self.kind in ("send", "recv") else None


def before(tracker: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Launch | None:
    given = dict(zip(operator.names, args, strict=False)) | kwargs
    tensors = tensors_in(list(given.values()))
    if operator.collective == "wait_tensor" or not tensors or any(map(_private.is_fake, tensors)):
        return None
    functional = "process_group" not in given
    if functional:
        process_group = _private.group_named(given["group_name"])
    else:
        process_group = dist.ProcessGroup.unbox(given["process_group"])
    card, backend = tracker.card(tensors[0].device), _private.backend_name(process_group, tensors[0].device)
    if card is None or backend in _STAND_INS:
        return None
    group = tracker.groups.get(process_group, tracker.journal.folder)
    launch = Launch(operator.collective, given, group, card, backend in HOST_BACKENDS, functional, here())
    if process_group is dist.group.WORLD:
        names_card = card is not HOST and not launch.on_host and launch.kind != "barrier"
        tracker.ranks.meet(group, card.number if names_card else None)
    _compare(tracker, launch, str(backend))
    return launch


def refused(launch: Launch, error: Exception) -> None:
    if launch.ledger and not isinstance(error, dist.DistError):
        launch.ledger.withdraw()


def _compare(tracker: Tracker, launch: Launch, backend: str) -> None:
    key: tuple[int, ...] | str = backend
    if launch.peer is not None:
        # gloo pairs its messages by tag, and lets them be short.
        if launch.on_host or not tracker.groups.sees_every_send or launch.peer in (-1, launch.group.rank):
            return
        key = (launch.group.rank, launch.peer) if launch.kind == "send" else (launch.peer, launch.group.rank)
    launch.ledger = tracker.groups.ledger(launch.group, key)
    if launch.ledger:
        tracker.groups.compare(key, launch.ledger, _describe(launch))


def _describe(launch: Launch) -> Call:
    kind, given = launch.kind, launch.given
    call = Call("send or recv" if launch.peer is not None else kind, site("", launch.place))
    if kind == "barrier":
        return call
    if "reduce_op" in given and _private.tells_reductions():
        call.kind += f" ({_private.reduction_name(given['reduce_op'])})"
    if launch.peer is None and launch.root is not None:
        call.kind += f" with root {launch.root}"
    # The side of the call that has the same size on every rank.
    gathers_into = kind == "all_gather" and not launch.functional
    tensors = (
        launch.tensors("out") if gathers_into or kind == "scatter" else launch.tensors("input", "tensor")
    )
    call.dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
    if kind == "all_to_all":
        call.sent, call.received = _exchanged(launch, "input"), _exchanged(launch, "output")
        return call
    times = launch.group.size if kind == "all_gather" and launch.functional else 1
    call.elements = times * sum(tensor.numel() for tensor in tensors)
    call.nbytes = times * sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    return call


def _exchanged(launch: Launch, side: str) -> list[int]:
    """The elements of an all-to-all's input or output that belong to the rank before, and to the rank after."""
    group, tensors = launch.group, launch.tensors(side) or launch.tensors("input")
    if f"{side}_split_sizes" not in launch.given:
        counts = [tensor.numel() for tensor in tensors]
    elif rows := launch.given[f"{side}_split_sizes"]:
        counts = [count * tensors[0].shape[1:].numel() for count in rows]
    else:
        counts = [tensors[0].numel() // group.size] * group.size
    return [counts[rank] if 0 <= rank < len(counts) else 0 for rank in (group.rank - 1, group.rank + 1)]


def after(tracker: Tracker, launch: Launch, result: Any) -> None:
    card, place = launch.card, launch.place
    own = tracker.groups.stream(launch.group, "" if launch.on_host else card.name, launch.peer)
    current = None if card is HOST else tracker.stream(card)
    blocking = not launch.functional and (caller.handle is None or not launch.given.get("async_op", True))
    stream = own
    if current and blocking and not launch.on_host:
        # It goes on the current stream, behind the group's earlier calls.
        current.wait(own.clock())
        stream = current
    elif current:
        own.wait(current.clock())
    if current:
        tracker.shared.hand_over(current.clock())
    work = stream.issue(place)
    for tensor, write in _accesses(tracker, launch, result):
        memory = tracker.memory(tensor) if is_dense(tensor) else None
        if memory and memory.card is HOST:
            tracker.host_access(memory, region(tensor), write, place)
            memory.record(work, region(tensor), write)
        elif memory:
            _effects.touch(tracker, work, tensor, memory, write)
    if (blocking and launch.on_host) or (launch.kind == "barrier" and not launch.given.get("async_op", True)):
        tracker.host_wait(stream.clock())
    if caller.handle:
        caller.handle.wait(stream.clock())
        caller.handle.device = "" if launch.kind == "barrier" else own.device  # A barrier holds up the host.


def _accesses(tracker: Tracker, launch: Launch, result: Any) -> list[tuple[torch.Tensor, bool]]:
    """Each tensor that the backend uses, and whether it is written."""
    kind, reads = launch.kind, launch.tensors("input")
    if launch.functional:
        writes = list(tensors_in(result))
        for tensor in writes:
            memory = tracker.memory(tensor, launch.place)
            if memory and memory.created is launch.place and memory.card is not HOST:
                tracker.allocate(memory, tracker.stream(memory.card), launch.place)
        if kind in ("all_reduce", "broadcast"):  # These work in place, or on a copy that is made at once.
            reads = []
    elif kind == "barrier":
        writes = []
    else:
        is_root = launch.root == launch.group.rank
        only_sends = kind == "send" or (kind == "broadcast" and is_root) or (kind == "reduce" and not is_root)
        writes = launch.tensors("out")
        (reads if only_sends else writes).extend(launch.tensors("tensor"))
    return [(tensor, False) for tensor in reads] + [(tensor, True) for tensor in writes]


def wait_for_tensor(tracker: Tracker, tensor: torch.Tensor) -> None:
    memory = tracker.memory(tensor)
    if memory is None:
        return
    for access, _ in list(unordered(memory, None)):
        if access.stream.collective and access.stream.device:
            tracker.stream(memory.card).wait({**access.stream.seen, access.stream: access.tick})
        elif access.stream.collective:
            tracker.host_wait({**access.stream.seen, access.stream: access.tick})
