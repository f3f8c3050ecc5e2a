"""What each collective sends and receives, after the checks that NCCL makes of its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# In the order of torch's ReduceOp.
REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
Reduction = tuple[int, float]  # a place in REDUCTIONS, and the factor of PREMUL_SUM
# Until then, all_to_all_single with no sizes cut the elements evenly, whatever the first dimension was.
_CHECKS_ROWS = torch.__version__ >= "2.14.0.dev0"
_UNSUPPORTED = {torch.int16: "Short", torch.uint16: "UInt16"}


@dataclass
class Call:
    """Data that only moves is in `sends` and `receives`, by rank. A reduction has `terms` and `result` instead."""

    name: str  # equal on all ranks if their calls match
    sends: dict[int, Tensor] = field(default_factory=dict)
    receives: dict[int, Tensor] = field(default_factory=dict)
    terms: list[Tensor] = field(default_factory=list)  # joined, and reduced with the other ranks'
    result: Tensor | None = None
    offset: int = 0  # where this rank's result starts in the reduced whole
    reduction: str = "SUM"
    factor: float = 1.0

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.sends.values(), *self.terms]

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.receives.values()) if self.result is None else [self.result]


class Calls:
    """The calls of one rank. Their names and arguments are those that native/collectives.h passes."""

    def __init__(self, rank: int, size: int, device_type: str) -> None:
        self.rank, self.size, self.device_type = rank, size, device_type

    def broadcast(self, tensor: Tensor, root: int) -> Call:
        call, data = Call(f"broadcast from rank {self._member(root)}"), self._flat(tensor)
        if self.rank == root:
            call.sends = {peer: data for peer in range(self.size) if peer != root}
        else:
            call.receives = {root: data}
        return call

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> Call:
        sends = dict.fromkeys(range(self.size), self._flat(tensor))
        return Call("all_gather", sends, self._by_rank(outputs, like=tensor))

    def all_gather_into_tensor(self, output: Tensor, tensor: Tensor) -> Call:
        whole, part = self._flat(output), self._flat(tensor)
        if whole.dtype != part.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if whole.numel() != part.numel() * self.size:
            raise ValueError("output tensor size must be equal to world_size times input tensor size")
        return self.all_gather(whole.tensor_split(self.size), part)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Call:
        call = Call(f"gather to rank {self._member(root)}", {root: self._flat(tensor)})
        if self.rank == root:
            call.receives = self._by_rank([self._flat(output) for output in outputs], like=tensor)
        return call

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Call:
        call = Call(f"scatter from rank {self._member(root)}", receives={root: self._flat(output)})
        if self.rank == root:
            call.sends = self._by_rank([self._flat(tensor) for tensor in inputs], like=output)
        return call

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
        sends = self._by_rank([self._flat(tensor) for tensor in inputs])
        return Call("all_to_all", sends, self._by_rank([self._flat(output) for output in outputs]))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> Call:
        if not (output_rows or input_rows or _CHECKS_ROWS):
            output, tensor = self._flat(output), self._flat(tensor)
        return self.all_to_all(self._split(output, output_rows), self._split(tensor, input_rows))

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Call:
        if tensor.is_sparse:
            raise RuntimeError(
                "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead."
            )
        data = self._flat(tensor)
        return _reduction("all_reduce", reduction, [data], data)

    def reduce(self, tensor: Tensor, reduction: Reduction, root: int) -> Call:
        data = self._flat(tensor)
        return _reduction(
            f"reduce to rank {self._member(root)}", reduction, [data], data if self.rank == root else None
        )

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction) -> Call:
        terms = list(self._by_rank(inputs, like=output).values())
        if terms[self.rank].numel() != output.numel():
            raise ValueError("Tensor operands of reduce_scatter must have the same number of elements")
        call = _reduction("reduce_scatter", reduction, terms, self._flat(output))
        call.offset = sum(term.numel() for term in terms[: self.rank])
        return call

    def reduce_scatter_tensor(self, output: Tensor, tensor: Tensor, reduction: Reduction) -> Call:
        whole = self._flat(tensor)
        if whole.dtype != output.dtype:
            raise TypeError("input tensor must be the same type as the output tensor.")
        if whole.numel() != output.numel() * self.size:
            raise ValueError("input tensor must be the same size as output size times world size")
        return self.reduce_scatter(output, whole.tensor_split(self.size), reduction)

    # A pair has a lane of its own, in which the sender is rank 0.

    def send(self, tensor: Tensor, peer: int) -> Call:
        return Call(
            f"send from rank {self.rank} to rank {self._member(peer)}", {1: self._flat(tensor, pair=True)}
        )

    def recv(self, tensor: Tensor, peer: int) -> Call:
        name = f"send from rank {self._member(peer)} to rank {self.rank}"
        return Call(name, receives={0: self._flat(tensor, pair=True)})

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"invalid rank: {rank}. The group has {self.size} ranks.")
        return rank

    def _check(self, tensor: Tensor) -> None:
        if tensor.device.type != self.device_type or tensor.layout != torch.strided:
            raise ValueError(f"Tensors must be {self.device_type.upper()} and dense")
        if tensor.dtype in _UNSUPPORTED:
            raise TypeError(
                f"Input tensor data type is not supported for NCCL process group: {_UNSUPPORTED[tensor.dtype]}"
            )

    def _flat(self, tensor: Tensor, pair: bool = False) -> Tensor:
        """The elements in the order in which they lie in memory, which is all that NCCL knows of them."""
        self._check(tensor)
        if pair and not torch.ops.aten.is_non_overlapping_and_dense.default(tensor):
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
        formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        if not pair and not any(tensor.is_contiguous(memory_format=layout) for layout in formats):
            raise ValueError("Tensors must be contiguous")
        return tensor.as_strided((tensor.numel(),), (1,))

    def _by_rank(self, tensors: Sequence[Tensor], like: Tensor | None = None) -> dict[int, Tensor]:
        if len(tensors) != self.size:
            raise ValueError(
                f"Tensor list must be of size world_size ({self.size}), and has {len(tensors)} tensors"
            )
        for tensor in tensors:
            self._check(tensor)
            if like is not None and tensor.dtype != like.dtype:
                raise TypeError("Tensors must have identical type")
        return dict(enumerate(tensors))

    def _split(self, tensor: Tensor, rows: list[int]) -> Sequence[Tensor]:
        data = self._flat(tensor)
        if not rows and len(tensor) % self.size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        rows = rows or [len(tensor) // self.size] * self.size
        if len(rows) != self.size:
            raise RuntimeError("Number of tensor splits not equal to group size")
        if sum(rows) != len(tensor):
            raise RuntimeError("Split sizes doesn't match total dim 0 size")
        return data.split([count * tensor.shape[1:].numel() for count in rows])


def _reduction(name: str, reduction: Reduction, terms: list[Tensor], result: Tensor | None) -> Call:
    operation, dtype = REDUCTIONS[reduction[0]], terms[0].dtype
    if operation in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{operation} with NCCL")
    if operation == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if operation == "PREMUL_SUM" and not dtype.is_floating_point:
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    name = f"{name} ({operation}) of {sum(term.numel() for term in terms)} x {dtype}"
    return Call(name, terms=terms, result=result, reduction=operation, factor=reduction[1])
