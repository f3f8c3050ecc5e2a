"""What runs in each of vLLM's workers."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import devsafe
from devsafe import DevsafeError, PeerGoneError, WeightMismatchError
from devsafe.integrations.vllm.fit import Ties, require_fit
from devsafe.integrations.vllm.ranks import explained, gather, on_every_rank

# Takes a subscriber's iterator of (name, tensor) pairs.
Reader = Callable[[Any], None]

_ATTEMPTS = 1000
_WHOLE = "The model is as it was. The next sync subscribes afresh, so it follows a restarted publisher."
_MIXED = "The model may hold a mix of versions. Sync again before generating."


@dataclass
class InitInfo:
    name: str


class Backend:
    """One rank's back end. `register` mixes it into vLLM's base class."""

    init_info_cls, update_info_cls = InitInfo, dict
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        from vllm import __version__
        from vllm.v1.worker.worker_base import WorkerBase

        if not __version__.startswith(("0.32.", "0.33.", "0.34.", "0.35.")):
            raise DevsafeError(f"The devsafe back end needs vLLM 0.32 to 0.35, not {__version__}.")
        super().__init__(config, vllm_config, device, model)  # type: ignore[call-arg]
        self.vllm_config, self.device, self.model = vllm_config, device, model
        self.name = ""
        self.subscriber: Any = None
        self.target: Reader = self.load  # where the subscriber's next pairs go
        self.loaded: list[Any] = []  # a sample of the model, taken after the last load
        self.ignored: list[str] = []  # published names that no rank reads
        self.reply: dict[str, Any] = {}  # to the last sync or verify
        # vLLM's own calls drop what a back end returns, and it sends functions to workers only in an insecure mode.
        WorkerBase.devsafe_sync = _sync
        WorkerBase.devsafe_verify = _verify
        WorkerBase.devsafe_confirm = _confirm

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if init_info.name != self.name:
            self.shutdown()
        self.name = init_info.name

    def start_weight_update(self) -> None:
        """The reload takes the model apart, so it does not begin until the ranks have agreed on a version."""

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        if "pairs" in update_info:  # `_sync` is inside a pull already.
            self.load(update_info["pairs"])
        else:
            self.pull(self.load)

    def finish_weight_update(self) -> None:
        """The reload has ended in `receive_weights`."""

    def shutdown(self) -> None:
        if self.subscriber is not None:
            self.subscriber.close()
        self.subscriber = None

    def pull(self, load: Reader) -> bool:
        """Give one version to `load` on all ranks. False if the model has the latest already."""
        try:
            # sleep(level=2) and reload_weights() replace the weights without telling the back end.
            if any(on_every_rank(lambda: self._sample() != self.loaded, _WHOLE)):
                self.shutdown()
            if self.subscriber is None:
                on_every_rank(self._subscribe, _WHOLE)
                self.ignored = require_fit(self.model, self.vllm_config, self.ties, _WHOLE)
            if not any(gather(self.ties.separate)):
                return self._pull_together(load, _MIXED)
            # The two ends of a tie come far apart, so they are compared in a pass of their own, before any write.
            if not self._pull_together(self.ties.require_equal, _WHOLE):
                return False
            on_every_rank(partial(self._read, self.subscriber.reload, load), _MIXED)
            return True
        except BaseException:
            self.shutdown()
            raise

    def _subscribe(self) -> None:
        # `keep`, so that the version can be loaded again however far the trainer runs ahead.
        self.subscriber = devsafe.WeightSubscriber(self.name, lambda pairs: self.target(pairs), keep=True)
        self.ties = Ties(self.model, self.subscriber.manifest)

    def _pull_together(self, reader: Reader, outcome: str) -> bool:
        for _ in range(_ATTEMPTS):
            offers = self._pull_if_agreed(reader, outcome)
            if len(offers) > 1:
                continue  # A publish fell between two ranks' pulls.
            if not self.subscriber.version:
                raise DevsafeError(
                    f"Publisher {self.name!r} has published nothing yet. Call its publish() first."
                )
            if len(set(gather(self.subscriber.run_id))) > 1:
                raise DevsafeError(
                    f"Publisher {self.name!r} restarted while the ranks were subscribing. {outcome}"
                )
            return offers != {None}
        raise DevsafeError(
            f"Versions come too fast for the ranks to catch the same one. Publish less often. {_WHOLE}"
        )

    def _pull_if_agreed(self, reader: Reader, outcome: str) -> set[int | None]:
        """Run `reader` if all ranks are offered the same version. Return the offers, with None for nothing newer."""
        offers: set[int | None] = set()
        is_offered = False

        def read_if_agreed(pairs: Any) -> None:
            nonlocal is_offered
            is_offered = True
            offers.update(gather(pairs.version))
            if offers == {pairs.version}:
                reader(pairs)

        failure = None
        try:
            self._read(self.subscriber.pull, read_if_agreed)
        except Exception as error:
            failure = error
        if not is_offered:  # This rank has yet to join the gather above.
            return set(gather(explained(failure, _WHOLE) if failure else None))
        if failure and not offers:  # That gather raised another rank's error.
            raise failure
        if len(offers) == 1:
            gather(explained(failure, outcome) if failure else None)
        # Otherwise the pull has raised only because nothing was taken, and has changed nothing.
        return offers

    def _read(self, call: Callable[[], Any], reader: Reader) -> None:
        """Pull or reload into `reader`. Its own error is raised, without the subscriber's advice to pull again."""
        errors = []

        def target(pairs: Any) -> None:
            try:
                reader(pairs)
            except Exception as error:
                errors.append(error)
                raise

        self.target = target
        try:
            call()
        except DevsafeError:
            if errors:
                raise errors[0] from None
            raise

    def load(self, pairs: Any) -> None:
        """Feed vLLM's loader one tensor at a time. On a GPU each is pinned, so they must not be kept."""
        from vllm.model_executor.model_loader import reload

        self.loaded = []
        if hasattr(reload, "start_reload"):
            reload.start_reload(self.model)
            finish = partial(reload.finish_reload, self.model, self.vllm_config.model_config, self.device)
        else:
            reload.initialize_layerwise_reload(self.model)
            finish = partial(reload.finalize_layerwise_reload, self.model, self.vllm_config.model_config)
        try:
            self.model.load_weights(self.ties.complete(pairs))
        except BaseException:
            with contextlib.suppress(Exception):  # Its complaint about missing weights would hide the cause.
                finish()
            raise
        finish()
        self.loaded = self._sample()

    def _sample(self) -> list[Any]:
        return [parameter.data.flatten()[:4].tolist() for parameter in self.model.parameters()]

    def differing(self) -> list[str]:
        """What loading the version held again would change. Only the real loader can tell, so it is run and undone."""
        from vllm.config import set_current_vllm_config

        saved = {name: tensor.to("cpu", copy=True) for name, tensor in _tensors(self.model).items()}
        sample, names = self.loaded, []
        try:
            with set_current_vllm_config(self.vllm_config):
                self._read(self.subscriber.reload, self.load)
        finally:
            for name, tensor in _tensors(self.model).items():
                if not _bytes(tensor).equal(_bytes(saved[name])):
                    names.append(name)
                    tensor.copy_(saved[name])
        self.loaded = [] if names else sample  # With no sample, the next sync loads again.
        return names


def _tensors(model: Any) -> dict[str, Any]:
    return {name: tensor.data for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def _bytes(tensor: Any) -> Any:
    import torch

    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


def _sync(worker: Any, name: str) -> dict[str, Any]:
    backend = worker.weight_transfer_engine

    def load(pairs: Any) -> None:
        worker.start_weight_update()
        worker.update_weights({"pairs": pairs})
        worker.finish_weight_update()

    def sync() -> dict[str, Any]:
        worker.init_weight_transfer_engine({"name": name})
        return {"loaded": backend.pull(load), "ignored": backend.ignored}

    return _reply(backend, sync)


def _verify(worker: Any, name: str) -> dict[str, Any]:
    backend = worker.weight_transfer_engine
    place = f"replica {worker.parallel_config.data_parallel_index}, rank {worker.rank}"

    def verify() -> dict[str, Any]:
        if not all(gather(backend.subscriber is not None and backend.name == name)):
            raise DevsafeError(f"vLLM holds no version of publisher {name!r}. Call sync first.")
        outcome = "The weights are as they were. Sync, and verify again."
        ranks = on_every_rank(lambda: (place, backend.differing()), outcome)
        found = [f"{where}: {', '.join(names)}" for where, names in ranks if names]
        if found:
            raise WeightMismatchError(
                f"vLLM differs from version {backend.subscriber.version} of publisher {name!r} in "
                f"{'; '.join(found)}. Sync to load it again."
            )
        return {}

    return _reply(backend, verify)


def _reply(backend: Backend, action: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Errors are returned: once a worker raises, vLLM takes the later ranks' replies for those of its next call."""
    try:
        backend.reply = action() | {"version": backend.subscriber.version, "run": backend.subscriber.run_id}
    except Exception as error:
        backend.reply = {"error": type(error).__name__, "message": str(error)}
        backend.reply["closed"] = isinstance(error, PeerGoneError) and error.closed
    return backend.reply


def _confirm(worker: Any, replica: str, expected: str) -> None:
    """Raise if this replica's reply was another. Only the last rank does, which leaves no reply unread."""
    config, reply = worker.parallel_config, worker.weight_transfer_engine.reply
    is_speaker = config.data_parallel_index == int(replica) and worker.rank == config.world_size - 1
    if is_speaker and reply != json.loads(expected):
        if "error" in reply:
            raise DevsafeError(f"Replica {replica} failed: {reply['message']}")
        raise DevsafeError(f"Replica {replica} holds version {reply['version']} of run {reply['run']}.")
