"""Whether published weights fit vLLM's model. Its loader would cut a tensor that is too big, and miss an absent one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from devsafe import WeightMismatchError
from devsafe.integrations.vllm.ranks import on_every_rank

_OPTIONAL = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")  # a quantized KV cache has defaults for these
_FIX = "Publish the whole model, with the names and shapes of the checkpoint that vLLM loaded."

Pairs = Iterable[tuple[str, Any]]


class Ties:
    """The embeddings that vLLM ties, set against the names in a publisher's manifest."""

    def __init__(self, model: Any, manifest: Mapping[str, Any]) -> None:
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        groups = defaultdict(list)
        for path, layer in model.named_modules():
            if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "weight"):
                groups[id(layer.weight)].append(path.removesuffix(".base_layer") + ".weight")
        self.manifest = manifest
        self.absent: dict[
            str, list[str]
        ] = {}  # for one published name of a tie, those that are not published
        self.separate: list[list[str]] = []  # ties that were published as several tensors
        for names in groups.values():
            given = [name for name in names if name in manifest]
            if given and given != names:
                self.absent[given[0]] = [name for name in names if name not in manifest]
            # The names of one tensor have equal entries.
            if any(manifest[name] != manifest[given[0]] for name in given):
                self.separate.append(given)

    def complete(self, pairs: Pairs) -> Iterator[tuple[str, Any]]:
        """The tensors, with a tie under each of its names, since vLLM may keep a packed copy for the output head."""
        added = {}
        for name, tensor in pairs:
            if name in self.manifest:  # The others are extra state.
                added.update(dict.fromkeys(self.absent.get(name, []), tensor))
                yield name, tensor
        yield from added.items()

    def require_equal(self, pairs: Pairs) -> None:
        tied = {name: tensor for name, tensor in pairs if any(name in names for names in self.separate)}
        for names in self.separate:
            if not all(tied[name].equal(tied[names[0]]) for name in names[1:]):
                raise WeightMismatchError(
                    f"vLLM ties {' and '.join(names)}, but they were published with different values. "
                    "Tie them in the trainer too."
                )


def require_fit(model: Any, config: Any, ties: Ties, outcome: str) -> list[str]:
    """Rehearse the load on every rank, and raise unless it fits. Return the published names that no rank reads."""
    import torch

    sources = {
        name: torch.empty(entry.shape, dtype=entry.dtype, device="meta")
        for name, entry in ties.complete(ties.manifest.items())
    }
    read = defaultdict(set)
    for parts in on_every_rank(lambda: _rehearse(model, config, sources), outcome):
        for name, part in parts:
            read[name].add(part)
    cut = [name for name, parts in read.items() if sum(size for _, size in parts) < sources[name].numel()]
    if cut:
        raise WeightMismatchError(
            f"vLLM's model is too small for {', '.join(cut)}. Make it from the trainer's config. {outcome}"
        )
    return [name for name in ties.manifest if name not in read]


def _rehearse(model: Any, config: Any, sources: dict[str, Any]) -> list[tuple[str, tuple[int, int]]]:
    """Run the loader with its writes held back. Return the (offset, size) of each read, by published name."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import layerwise, utils

    touched = defaultdict(set)

    class HoldWrites(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func not in (torch.Tensor.copy_, torch.Tensor.fill_):
                return func(*args, **(kwargs or {}))
            if func is torch.Tensor.copy_:
                args[1].expand(args[0].shape)  # It raises where the copy would.
            for tensor in filter(torch.is_tensor, args):
                touched[tensor.untyped_storage()].add((tensor.storage_offset(), tensor.numel()))
            return args[0]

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
