"""What an operator does to its arguments, worked out once from its schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devsafe.sanitizer.hooks import _private

# Their tensor arguments give only a shape, a dtype or an address.
_NO_ACCESS = {
    "_has_compatible_shallow_copy_type",
    "_has_same_storage_numel",
    "_new_zeros_with_same_feature_meta",
    "_unsafe_view",
    "is_pinned",
    "is_same_size",
    "is_set_to",
    "record_stream",
    "resize_",
    "resize_as_",
    "set_",
    "unsafe_split",
    "unsafe_split_with_sizes",
}
# The host must learn a value before they return, though torch has no tag on them that says so.
_WAITS = {
    "_linalg_check_errors",
    "_linalg_eigh",
    "_linalg_eigvals",
    "_linalg_svd",
    "is_nonzero",
    "linalg_eig",
    "linalg_eigvals",
}
# They change which memory a tensor has, or who may use it.
_BOOKKEEPING = {"record_stream", "set_"}
_RESIZES = {"resize_", "resize_as_", "resize_storage_bytes_"}
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
# An operator's name begins with its kind, give or take underscores.
_COLLECTIVES = (
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "reduce_scatter",
    "reduce",
    "scatter",
    "send",
    "wait_tensor",
)
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_SEQUENCES = (list, tuple)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_TENSORS = (type(None), float, int)
_COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "bernoulli_"}


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    # (position, keyword, is written) for each argument whose memory is touched
    touched: tuple[tuple[int, str, bool], ...]
    allocates: bool
    fills: bool
    waits: bool
    copies: bool
    indexes: bool
    bookkeeping: bool
    resizes: bool
    collective: str  # its kind, or empty
    names: tuple[str, ...]  # of its arguments
    builtin: bool
    composite: bool
    inert: bool  # it touches no memory
    is_view: bool  # inert, and made of no other operators
    is_kernel: bool  # torch's own, and no more than a kernel on the current stream
    tensor_positions: tuple[int, ...]
    run: Callable[..., Any]
    function: object  # kept, so that its id stays its own


def describe(function: Any) -> Operator:
    namespace, name, arguments, returns = _private.schema(function)
    builtin = namespace == "aten"
    # lift_fresh is how torch.tensor() and torch.from_numpy() announce their result.
    fresh = builtin and name == "lift_fresh"
    like = builtin and (name.startswith("new_") or name.endswith("_like"))
    shape_only = namespace == "prim" or (builtin and (name in _NO_ACCESS or name.startswith("sym_")))
    shape_only |= torch.Tag.inplace_view in function.tags
    collective = ""
    if namespace in _COLLECTIVE_NAMESPACES:
        collective = collective_kind(name)
        shape_only = not collective  # such as the wrapping of a result that has yet to be waited for
    touched = tuple(
        (position, argument.name, argument.alias_info is not None)
        for position, argument in enumerate(arguments)
        if "Tensor" in str(argument.type) and not shape_only
        if (argument.alias_info.is_write if argument.alias_info else not like)
    )
    results = [result for result in returns if "Tensor" in str(result.type) and result.alias_info is None]
    allocates = fresh or (bool(results) and not shape_only and namespace != "c10d")
    learns = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(function.tags)
    waits = fresh or name in _WAITS or (bool(learns) and name not in _INDEXING)
    waits |= (
        builtin and name == "normal" and any((a.name, str(a.type)) == ("std", "Tensor") for a in arguments)
    )
    copies, indexes = builtin and name in _COPIES, builtin and name in _INDEXING
    bookkeeping = builtin and name in _BOOKKEEPING
    resizes = namespace in ("aten", "inductor") and name in _RESIZES
    fills = "empty" not in name
    composite = _private.is_composite(function)
    inert = not (touched or allocates or bookkeeping or resizes)
    return Operator(
        name=name,
        touched=touched,
        allocates=allocates,
        fills=fills,
        waits=waits,
        copies=copies,
        indexes=indexes,
        bookkeeping=bookkeeping,
        resizes=resizes,
        collective=collective,
        names=tuple(argument.name for argument in arguments),
        builtin=builtin,
        composite=composite,
        inert=inert,
        is_view=inert and not composite,
        is_kernel=builtin
        and fills
        and not (inert or composite or waits or copies or indexes or bookkeeping or resizes),
        tensor_positions=tuple(n for n, argument in enumerate(arguments) if str(argument.type) == "Tensor"),
        run=_private.native_call(function) if builtin else function,
        function=function,
    )


def collective_kind(name: str) -> str:
    letters = name.replace("_", "").replace("isend", "send").replace("irecv", "recv")
    return next((kind for kind in _COLLECTIVES if letters.startswith(kind.replace("_", ""))), "")


def tensors_in(value: object) -> Sequence[torch.Tensor]:
    if type(value) is torch.Tensor or isinstance(value, torch.Tensor):  # The first is quicker.
        return (value,)
    if isinstance(value, _SEQUENCES):
        return [tensor for item in value for tensor in tensors_in(item)]
    return ()


def uses_of(operator: Operator, args: Any, kwargs: Any) -> list[tuple[torch.Tensor, bool]]:
    """Each tensor whose memory the call touches, and whether it is written."""
    uses = []
    for position, keyword, write in operator.touched:
        value = args[position] if position < len(args) else kwargs.get(keyword)
        if type(value) in _PLAIN:  # isinstance is slow to say no about a tensor.
            uses.append((value, write))
        elif type(value) not in _NO_TENSORS:
            uses += [(tensor, write) for tensor in tensors_in(value)]
    return uses


def numbers_as_tensors(operator: Operator, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A mode is given a number where torch had wrapped it in a tensor, and few operators take it back like that."""
    numbers = [n for n in operator.tensor_positions if n < len(args) and type(args[n]) in _NUMBER_TYPES]
    if not numbers or _private.takes_numbers(operator.function):
        return None
    return tuple(
        torch.tensor(value, dtype=_NUMBER_TYPES[type(value)], device="cpu") if n in numbers else value
        for n, value in enumerate(args)
    )


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def indexing_waits(operator: Operator, args: tuple[Any, ...]) -> bool:
    """A mask must be counted, and indices on the host go up in a blocking copy. So do bernoulli_'s probabilities."""
    indices = tensors_in(args[1:2])
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    if "put" in operator.name and len(indices) == len(masks) == 1 and args[2].is_cpu and args[2].numel() == 1:
        return masks[0].is_cpu  # torch turns this one into masked_fill_.
    return bool(masks) or any(index.is_cpu for index in indices)
