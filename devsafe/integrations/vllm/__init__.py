"""A vLLM weight-transfer back end, and `sync` and `verify`, which drive it."""

# vLLM imports this package in every process, whatever its release. So torch and vLLM are imported where used.

import contextlib
import warnings
from typing import Any

import devsafe
from devsafe import DevsafeError, PeerGoneError, WeightMismatchError
from devsafe.integrations.vllm.backend import Backend
from devsafe.integrations.vllm.clients import Offline, Server

__all__ = ["sync", "verify"]

_ATTEMPTS = 5


def sync(llm: Any, name: str) -> int:
    """Load the latest version of a publisher into every rank of every replica, and reset vLLM's caches.

    Args:
        llm: a `vllm.LLM` made with `weight_transfer_config=WeightTransferConfig(backend="devsafe")`, or the URL
            of a server that was started with that setting, such as `"http://127.0.0.1:8000"`.
        name: the publisher's `.name`.

    Returns:
        The version that vLLM now holds. With nothing newer, that is the one it held, and the caches stay.

    Raises:
        PeerGoneError: there is no such publisher, or it has ended and has nothing newer. See `.closed`.
        WeightMismatchError: the weights do not fit vLLM's model, which is as it was.
        DevsafeError: the load failed, the replicas differ, or vLLM is not set up for devsafe.

    Example:
        With an `llm`, and a `trainer` that is the same model in Transformers:

        >>> import devsafe
        >>> from devsafe.integrations.vllm import sync
        >>> with devsafe.WeightPublisher(trainer) as publisher:
        ...     version = publisher.publish()  # after each optimizer step
        ...     sync(llm, publisher.name)
        1
    """
    client = _connect(llm, name)
    with client.paused():
        # Independent replicas each take their own latest, so a publish in between needs another attempt.
        for _ in range(_ATTEMPTS):
            reply, objections = client.call("devsafe_sync", name)
            if objections or reply.get("loaded"):
                client.reset_caches()
            _raise_error(reply, objections)
            if not objections:
                break
        else:
            raise DevsafeError(
                f"The data-parallel replicas still differ after {_ATTEMPTS} attempts. Sync again before generating. "
                f"Replica 0 holds version {reply['version']}. {' '.join(objections)}"
            )
        # vLLM's own calls may have loaded this version, or an earlier sync may have failed to reset the caches.
        if client.get_version() != str(reply["version"]):
            if not reply["loaded"]:
                client.reset_caches()
            client.set_version(str(reply["version"]))
    if reply["ignored"]:
        warnings.warn(f"vLLM's loader has no use for {', '.join(reply['ignored'])}.", stacklevel=2)
    return reply["version"]


def verify(llm: Any, name: str) -> int:
    """Check that each parameter of each rank is, bit for bit, what loading the version held gives.

    Each rank copies its weights to the host, loads the version again, compares, and puts back what it had.

    Args:
        llm: a `vllm.LLM`, or the URL of a running server.
        name: the publisher's `.name`, as given to `sync`.

    Returns:
        The version that was checked: that of the last `sync`, however far the trainer has run on.

    Raises:
        WeightMismatchError: names each parameter that differs, with its rank. The next `sync` repairs them.
        DevsafeError: vLLM holds no version of that publisher, or could not load it again.

    Example:
        With an `llm` and a `trainer`, as for `sync`:

        >>> import devsafe
        >>> from devsafe.integrations.vllm import sync, verify
        >>> with devsafe.WeightPublisher(trainer) as publisher:
        ...     version = publisher.publish()
        ...     sync(llm, publisher.name), verify(llm, publisher.name)
        (1, 1)
    """
    client = _connect(llm, name)
    with client.paused():
        reply, objections = client.call("devsafe_verify", name)
    _raise_error(reply, objections)
    if objections:
        raise WeightMismatchError(f"Replica 0 holds version {reply['version']}. {' '.join(objections)}")
    return reply["version"]


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    # An error here would stop a vLLM that has no use for devsafe, such as one older than weight transfer.
    with contextlib.suppress(Exception):
        from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory

        engine = type("DevsafeEngine", (Backend, WeightTransferEngine), {})
        WeightTransferEngineFactory.register_engine("devsafe", engine)


def _connect(llm: Any, name: str) -> Offline | Server:
    if not isinstance(name, str):
        raise TypeError(f"name must be the publisher's .name, not a {type(name).__name__}.")
    if isinstance(llm, str):
        return Server(llm)
    return Offline(llm)


def _raise_error(reply: dict[str, Any], objections: list[str]) -> None:
    if "error" in reply:
        error = getattr(devsafe, reply["error"], DevsafeError)(" ".join([reply["message"], *objections]))
        if isinstance(error, PeerGoneError):
            error.closed = reply["closed"]
        raise error
