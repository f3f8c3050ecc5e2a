"""A vLLM weight-transfer back end, and `sync`, which drives it."""

# vLLM imports this module in every process, whatever its release. So torch and vLLM are imported where used.

import contextlib
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import devsafe
from devsafe import DevsafeError, WeightMismatchError

_AGREEMENT_SECONDS = 30
_OPTIONAL = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")  # a quantized KV cache has defaults for these
_FIX = "Publish the whole model, with the names and shapes of the checkpoint that vLLM loaded."


def sync(llm: Any, name: str) -> int:
    """Load the latest version of the publisher called `name` into `llm`, and return the version that it holds."""
    config = llm.llm_engine.vllm_config.weight_transfer_config
    if config is None or config.backend != "devsafe":
        raise DevsafeError(
            'Make the LLM with weight_transfer_config=WeightTransferConfig(backend="devsafe").'
        )
    if not isinstance(name, str):
        raise TypeError(f"name must be the publisher's .name, not a {type(name).__name__}.")
    reply = llm.collective_rpc("devsafe_sync", args=(name,))[0]
    if "error" in reply:
        raise getattr(devsafe, reply["error"], DevsafeError)(reply["message"])
    if reply["loaded"] or llm.get_weight_version() != str(reply["version"]):
        if not llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise DevsafeError("vLLM has the new weights, but could not reset its prefix cache. Sync again.")
        llm.llm_engine.reset_encoder_cache()
        llm.update_weight_version(str(reply["version"]))
    if reply["ignored"]:
        warnings.warn(f"vLLM's loader has no use for {', '.join(reply['ignored'])}.", stacklevel=2)
    return reply["version"]


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    # An error here would stop a vLLM that has no use for devsafe, such as one older than weight transfer.
    with contextlib.suppress(Exception):
        from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory

        engine = type("DevsafeEngine", (_Engine, WeightTransferEngine), {})
        WeightTransferEngineFactory.register_engine("devsafe", engine)


def _sync_worker(worker: Any, name: str) -> dict[str, Any]:
    """Errors are returned: once a worker raises, vLLM takes the other ranks' replies for those of its next call."""

    def update() -> None:
        worker.start_weight_update()
        worker.update_weights({})
        worker.finish_weight_update()

    engine = worker.weight_transfer_engine
    try:
        worker.init_weight_transfer_engine({"name": name})
        if loaded := engine.hold():
            _on_every_rank(update, "The model may hold a mix of versions. Sync again before generating.")
        return {"version": engine.subscriber.version, "loaded": loaded, "ignored": engine.ignored}
    except Exception as error:
        engine.shutdown()
        return {"error": type(error).__name__, "message": str(error)}


@dataclass
class _InitInfo:
    name: str


class _Engine:
    """One rank's back end. `register` mixes it into vLLM's base class."""

    init_info_cls, update_info_cls = _InitInfo, dict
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
        self.weights: dict[str, Any] = {}  # the version that awaits loading
        self.loaded: list[Any] = []  # a sample of the model, taken after the last load
        self.ignored: list[str] = []  # published names that no rank reads
        # vLLM's own calls drop what a back end returns, and it sends functions to workers only in an insecure mode.
        WorkerBase.devsafe_sync = _sync_worker

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        if init_info.name != self.name:
            self.shutdown()
        self.name = init_info.name

    def start_weight_update(self) -> None:
        """The reload takes the model apart, so it does not begin until a version is held."""

    def finish_weight_update(self) -> None:
        """The reload has ended in `receive_weights`."""

    def hold(self) -> bool:
        """Pin one version on all ranks and check that it fits. False if the model has it already."""
        whole = (
            "The model is as it was. The next sync subscribes afresh, so it follows a restarted publisher."
        )
        try:
            # sleep(level=2) and reload_weights() replace the weights without telling the back end.
            if any(_on_every_rank(lambda: self._sample() != self.loaded, whole)):
                self.shutdown()
            is_first, deadline = self.subscriber is None, time.monotonic() + _AGREEMENT_SECONDS
            while len(set(_on_every_rank(lambda: self._pull(deadline), whole))) > 1:
                pass  # A publish fell between two ranks' pulls, so those behind catch up.
            if self.weights:
                _on_every_rank(lambda: _complete_ties(self.model, self.weights), whole)
            if is_first:
                self.ignored = _require_fit(self.model, self.vllm_config, self.weights, whole)
        except BaseException:
            self.shutdown()
            raise
        return bool(self.weights)

    def _pull(self, deadline: float) -> int:
        if time.monotonic() > deadline:
            raise DevsafeError(
                "Versions come too fast for the ranks to catch the same one. Publish less often."
            )
        if self.subscriber is None:
            self.subscriber = devsafe.WeightSubscriber(self.name, self._keep)
        if not self.subscriber.pull() and not self.subscriber.version:
            raise DevsafeError(
                f"Publisher {self.name!r} has published nothing yet. Call its publish() first."
            )
        return self.subscriber.version

    def _keep(self, pairs: Any) -> None:
        # A host tensor is a view that pins its version. One on a GPU is a copy, and vLLM leaves no room for all.
        self.weights = {name: value.cpu() for name, value in pairs if name in self.subscriber.manifest}

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        from vllm.model_executor.model_loader import reload

        if not self.weights and not self.hold():
            return
        weights, self.weights, self.loaded = self.weights, {}, []
        if hasattr(reload, "start_reload"):
            reload.start_reload(self.model)
            finish = partial(reload.finish_reload, self.model, self.vllm_config.model_config, self.device)
        else:
            reload.initialize_layerwise_reload(self.model)
            finish = partial(reload.finalize_layerwise_reload, self.model, self.vllm_config.model_config)
        try:
            self.model.load_weights(iter(weights.items()))
        except BaseException:
            with contextlib.suppress(Exception):  # Its complaint about missing weights would hide the cause.
                finish()
            raise
        finish()
        self.loaded = self._sample()

    def _sample(self) -> list[Any]:
        return [parameter.data.flatten()[:4].tolist() for parameter in self.model.parameters()]

    def shutdown(self) -> None:
        if self.subscriber is not None:
            self.subscriber.close()
        self.subscriber, self.weights = None, {}


def _on_every_rank(step: Callable[[], Any], outcome: str) -> list[Any]:
    """Each rank's result of `step`. If it fails on one, all raise, so that none is left waiting."""
    from torch.distributed import all_gather_object
    from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

    try:
        results = [step()]
    except DevsafeError as error:
        results = [type(error)(f"{error} {outcome}")]
    except Exception as error:
        results = [DevsafeError(f"vLLM raised {error!r}. {outcome}")]
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            all_gather_object(gathered, results, group.cpu_group)
            results = [result for part in gathered for result in part]
    for result in results:
        if isinstance(result, DevsafeError):
            raise result
    return results


def _complete_ties(model: Any, weights: dict[str, Any]) -> None:
    """Give a tied embedding under each of its names, since vLLM may keep a packed copy for the output head."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    ties = defaultdict(list)
    for path, layer in model.named_modules():
        if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "weight"):
            ties[id(layer.weight)].append(path.removesuffix(".base_layer") + ".weight")
    for names in ties.values():
        if given := [weights[name] for name in names if name in weights]:
            if not all(other.is_set_to(given[0]) or other.equal(given[0]) for other in given):
                raise WeightMismatchError(
                    f"vLLM ties {' and '.join(names)}, but they were published with different values. "
                    "Tie them in the trainer too."
                )
            weights.update(dict.fromkeys(names, given[0]))


def _require_fit(model: Any, config: Any, weights: dict[str, Any], outcome: str) -> list[str]:
    """vLLM would cut a tensor that is too big, and pass over a missing one. Return the names that it ignores."""
    read = defaultdict(set)
    for parts in _on_every_rank(lambda: _rehearse(model, config, weights), outcome):
        for name, part in parts:
            read[name].add(part)
    cut = [name for name, parts in read.items() if sum(size for _, size in parts) < weights[name].numel()]
    # Experts are also spread over data-parallel replicas, whose reads are not seen here.
    if cut and config.parallel_config.data_parallel_size == 1:
        raise WeightMismatchError(
            f"vLLM's model is too small for {', '.join(cut)}. Make it from the trainer's config. {outcome}"
        )
    return [name for name in weights if name not in read]


def _rehearse(model: Any, config: Any, weights: dict[str, Any]) -> list[tuple[str, tuple[int, int]]]:
    """Run the loader with its writes held back. Return the (offset, size) of each read, by published name."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import layerwise, utils

    touched = defaultdict(set)

    class HoldWrites(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func not in (torch.Tensor.copy_, torch.Tensor.fill_):
                return func(*args, **(kwargs or {}))
            for tensor in filter(torch.is_tensor, args):
                touched[tensor.untyped_storage()].add((tensor.storage_offset(), tensor.numel()))
            return args[0]

    sources = {name: torch.empty_like(tensor, device="meta") for name, tensor in weights.items()}
    every_name = dict(model.named_parameters(remove_duplicate=False))
    aliases = every_name.keys() - dict(model.named_parameters()).keys()
    attributes = {parameter: vars(parameter).copy() for parameter in model.parameters()}
    with set_current_vllm_config(config):
        layerwise.initialize_layerwise_reload(model)
        try:
            parameters = dict(model.named_parameters())
            with HoldWrites():
                model.load_weights(iter(sources.items()))
        except Exception as error:
            raise WeightMismatchError(f"vLLM's loader refuses the weights with {error!r}. {_FIX}") from error
        finally:
            for layer in model.modules():
                layerwise.get_layerwise_info(layer).load_numel = 0  # So vLLM only puts the old tensors back.
            layerwise.logger.disabled = True  # It would report each layer as not loaded.
            layerwise.finalize_layerwise_processing(model, config.model_config)
            layerwise.logger.disabled = False
            for parameter, saved in attributes.items():
                parameter.__dict__ = saved  # A bias keeps the reload's loader, which ignores later weights.
    unfilled = []
    for name, parameter in parameters.items():
        written = sum(size for _, size in touched[parameter.untyped_storage()])
        is_optional = name in aliases or name.endswith(_OPTIONAL)
        if written < utils.get_tensor_load_numel(parameter) and not is_optional:
            unfilled.append(name)
    if unfilled:
        raise WeightMismatchError(f"The published weights do not fill vLLM's {', '.join(unfilled)}. {_FIX}")
    return [(name, part) for name, source in sources.items() for part in touched[source.untyped_storage()]]
