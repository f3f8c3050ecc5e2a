"""The trainer's side of a weight sync."""

import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NoReturn, Self

import torch

from devsafe._core._backend import HOST
from devsafe._core._errors import DevsafeError, StagingWarning, warn
from devsafe._core.tensors._layout import require_float
from devsafe._ipc._cards import SendersCard
from devsafe._ipc._handles import ExportError
from devsafe._weights import _roster
from devsafe._weights._call_lock import CallLock
from devsafe._weights._channel import deadline_after, stem_of, whole_number
from devsafe._weights._ranks import reporting_failure
from devsafe._weights._sharded import ShardedWriter
from devsafe._weights._source import AnySource, Read, Source, for_each_part, reader_of
from devsafe._weights._writer import Fill, Writer

_TRANSPORTS = ("host", "ipc", "auto")


class WeightPublisher:
    """The trainer's side of a weight sync: offers numbered versions of a model to this user's processes.

    Making it fixes the names, shapes and dtypes and reserves memory for two versions, but publishes nothing. Each
    older version that a subscriber holds costs one more copy. It is a context manager, and cannot be pickled: send
    its `name`. If the source holds DTensors, as an FSDP2 model does, every rank of their mesh makes the publisher
    and calls `publish`.

    Args:
        source: An `nn.Module`, a nested mapping of tensors, a TensorDict, or a function that gives a mapping or
            `(name, tensor)` pairs. A function is called now and at each `publish`. With a generator of pairs, or
            with no source, the publisher starts at its first `publish`, which fixes the layout.
        name: What subscribers ask for. By default a random one.
        dtype: The type in which floating-point tensors travel. By default their own.
        transport: `"host"` keeps the versions in shared memory. `"ipc"` keeps them on the source's GPU, which
            subscribers must see. `"auto"` is `"ipc"` where that works, and otherwise `"host"` with a
            `StagingWarning`. A source with no tensor on a GPU always uses `"host"`.

    Raises:
        SharedMemoryError: There is no room for two versions, or `"ipc"` does not work here or for a sharded source.
        DevsafeError: A running publisher has the name, or the source holds something that cannot be sent, such as
            a sparse, quantized or meta tensor, or a merged PEFT adapter.
        TypeError: `source` is of another kind, or `dtype` is not a floating-point type.
        ValueError: The source is empty, or `transport` is unknown, or is `"ipc"` with a generator or no source.

    Example:
        >>> import torch, devsafe
        >>> trainer, worker = torch.nn.Linear(4, 2).to("cuda:0"), torch.nn.Linear(4, 2).to("cuda:1")
        >>> with devsafe.WeightPublisher(trainer) as publisher:
        ...     subscriber = devsafe.WeightSubscriber(publisher.name, worker)  # usually in another process
        ...     publisher.publish(), subscriber.pull()
        (1, 1)
        >>> torch.equal(worker.weight.cpu(), trainer.weight.cpu())
        True
    """

    def __init__(
        self,
        source: AnySource | None = None,
        *,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        transport: str = "host",
    ) -> None:
        require_float(dtype)
        if transport not in _TRANSPORTS:
            raise ValueError(f"transport is {transport!r}. It must be one of {str(_TRANSPORTS)[1:-1]}.")
        self._pid, self._dtype = os.getpid(), dtype
        self._source = Source(dtype, secrets.token_hex(8))
        self._name = self.run_id if name is None else name
        self._writer: Writer | ShardedWriter | None = None
        with reporting_failure():
            self._read = None if source is None else reader_of(source)
        if self._read and not isinstance(source, Iterator):
            self._start(self._read, name, transport)
        elif transport == "ipc":
            raise ValueError(
                'transport="ipc" must know the size of the weights beforehand. Make the publisher from the model '
                'or from a function, or use transport="host".'
            )
        stem_of(self._name)  # A bad name is refused now, even if it is claimed later.
        self._calls = CallLock(f"Publisher {self._name!r}")

    def _start(self, read: Read, name: str | None, transport: str) -> None:
        with reporting_failure():
            for_each_part(read(), self._source.describe)
            if self._source.manifest.is_empty:
                raise ValueError("The source holds no tensors, so there is nothing to sync.")
        if transport != "host" and self._source.bytes_on_cards:
            try:
                self._start_on_gpu()
                return
            except ExportError as error:
                if transport == "ipc":
                    raise
                warn(f"Weights travel through the host. {error}", StagingWarning)
        if self._source.shardings:
            self._writer = ShardedWriter(name, self._source)
            self._name = self._writer.name
        else:
            self._writer = Writer(self._name, self._source.manifest)

    def _start_on_gpu(self) -> None:
        if self._source.shardings:
            raise ExportError(
                'The source is sharded, and no GPU should hold a whole version. Use transport="host".'
            )
        ((gpu, _),) = self._source.bytes_on_cards.most_common(1)
        self._writer = Writer(self._name, replace(self._source.manifest, card=SendersCard.of(gpu)))
        self._source.device = gpu

    @property
    def name(self) -> str:
        """The name to give to `WeightSubscriber`."""
        return self._name

    @property
    def transport(self) -> str:
        """Where the versions are: `"host"` (in shared memory) or `"ipc"` (on the source's GPU)."""
        return "host" if self._source.device == HOST else "ipc"

    @property
    def run_id(self) -> str:
        """A random string, new for each publisher. After a restart it tells two versions with one number apart."""
        return self._source.manifest.run_id

    @property
    def version(self) -> int:
        """The latest version published, or 0 before the first."""
        return self._writer.version if self._writer else 0

    @property
    def subscribers(self) -> list[_roster.SubscriberStatus]:
        """The living subscribers on this node.

        Each has `pid`, the `version` that it holds, and the `seconds` since it took that version or joined.
        """
        return _roster.living(self.run_id)

    def wait_for(self, version: int, timeout: float | None = None) -> bool:
        """Wait until every living subscriber on this node holds `version` or a later one.

        Args:
            version: The oldest acceptable version. To bound staleness, pass `publisher.version - lag`.
            timeout: The most seconds to wait. None waits for ever.

        Returns:
            Whether they did in time. With no subscribers it is True, so check `subscribers` if workers may not have
            started.

        Raises:
            DevsafeError: The publisher is closed.

        Example:
            >>> import torch, devsafe
            >>> with devsafe.WeightPublisher(torch.nn.Linear(4, 2)) as publisher:
            ...     subscriber = devsafe.WeightSubscriber(publisher.name, torch.nn.Linear(4, 2))
            ...     version = publisher.publish()
            ...     publisher.wait_for(version, timeout=0.01), subscriber.pull(), publisher.wait_for(version)
            (False, 1, True)
        """
        version, deadline = whole_number(version, "version"), deadline_after(timeout)
        while True:
            is_reached = all(subscriber.version >= version for subscriber in self.subscribers)
            self._calls.require_open()
            if is_reached or time.monotonic() >= deadline:
                return is_reached
            time.sleep(0.005)

    def publish(self, version: int | None = None, *, source: AnySource | None = None) -> int:
        """Make what the source holds now the latest version. It never waits for a subscriber.

        It first waits for every GPU that the process has used. Do not change the source while it runs. If it fails,
        nothing is published, and the next call may succeed.

        Args:
            version: The version's number, which must be above the last. By default the first is 1 and each is one
                more. Pass `version=700` to resume from a checkpoint.
            source: Replaces the publisher's source for this version, with the same names, shapes and dtypes. A
                generator is read one tensor at a time and, once begun, to its end even after an error.

        Returns:
            The version's number.

        Raises:
            WeightMismatchError: The source has changed its names, shapes or dtypes, or has ended early.
            SharedMemoryError: Subscribers hold every version, and there is no room for another.
            PeerGoneError: Another rank of a sharded source has closed its publisher or died.
            DevsafeError: The publisher is closed or belongs to the parent of this forked process, or the source
                cannot be read any more, like a used generator or the `state_dict()` of a model that has since moved.
            ValueError: `version` is not above the last.

        Example:
            >>> import torch, devsafe
            >>> with devsafe.WeightPublisher(torch.nn.Linear(4, 2)) as publisher:
            ...     publisher.publish(), publisher.publish(version=700), publisher.publish()
            (1, 700, 701)
        """
        if self._pid != os.getpid():
            raise DevsafeError("This publisher belongs to the parent process. Make a new one in the child.")
        if version is not None:
            version = whole_number(version, "version")
        return self._calls.run(partial(self._publish, version, source))

    def _publish(self, version: int | None, source: AnySource | None) -> int:
        def prepare() -> Fill:
            read = self._read if source is None else reader_of(source)
            if read is None:
                raise DevsafeError(
                    "This publisher has no source that it can read, as a generator serves only once. "
                    "Pass this version's: publish(source=generator)."
                )
            return self._source.prepare(read)

        if self._writer:
            return self._writer.write(prepare, version)
        self._source = Source(self._dtype, self.run_id)
        self._writer = Writer(self._name, self._source.manifest)
        try:
            return self._writer.write(prepare, version)
        finally:
            self._read = None
            if not self.version:  # Half a layout must not become the layout.
                failed, self._writer = self._writer, None
                failed.close()

    def close(self) -> None:
        """Give up the name and the memory, from any thread or a signal handler.

        Subscribers can still pull the last version, and then get `PeerGoneError`, even with `follow=True`. So close
        when the job is done, and not in a `finally`. Leaving a `with` block by an error counts as a death instead.

        Example:
            >>> import torch, devsafe
            >>> publisher = devsafe.WeightPublisher(torch.nn.Linear(4, 2))
            >>> subscriber = devsafe.WeightSubscriber(publisher.name, torch.nn.Linear(4, 2))
            >>> publisher.publish()
            1
            >>> publisher.close()
            >>> subscriber.pull()
            1
        """
        self._calls.close(partial(self._release, finished=True))

    def _release(self, finished: bool) -> None:
        if self._writer:
            self._writer.close(finished=finished)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        # A trainer that leaves the block by an error has died, and followers should wait for its restart.
        finished = error is None or (isinstance(error, SystemExit) and not error.code)
        self._calls.close(partial(self._release, finished))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A WeightPublisher stays in its process. Send its .name, and subscribe with that.")
