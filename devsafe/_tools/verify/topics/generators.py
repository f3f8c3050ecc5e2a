"""A GPU's random generator, whose state frameworks save, restore and edit."""

import struct

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect, raises
from devsafe._tools.verify.rig import Rig


def _draw(generator: torch.Generator, count: int = 5) -> list[float]:
    return torch.randn(count, device=generator.device, generator=generator).tolist()


@check(backends=CUDA_LIKE)
def the_state_is_a_seed_and_an_offset(rig: Rig) -> None:
    """A generator's state is 16 bytes: its seed, and an offset that each draw raises by a multiple of 4."""
    generator = torch.Generator(rig.card).manual_seed(7)
    _draw(generator)
    seed, offset = struct.unpack("QQ", bytes(generator.get_state().tolist()))
    expect("the seed and the offset", (seed, offset), (7, generator.get_offset()))
    expect("the offset is a positive multiple of 4", offset > 0 and offset % 4 == 0, True)
    with raises(RuntimeError, "multiple of 4"):
        generator.set_offset(offset + 1)
    with raises(RuntimeError, "RNG state is wrong size"):
        generator.set_state(torch.get_rng_state())


@check(backends=CUDA_LIKE)
def a_seed_and_an_offset_decide_the_numbers(rig: Rig) -> None:
    """Generators with one seed and one offset draw the same numbers, and another offset gives others."""
    first, second = (torch.Generator(rig.card).manual_seed(7) for _ in range(2))
    _draw(first)
    second.set_offset(first.get_offset())
    expect("the second generator's numbers", _draw(second), _draw(first))
    second.set_offset(first.get_offset() + 64)
    expect("the numbers that two offsets share", set(_draw(first, 64)) & set(_draw(second, 64)), set())


@check(backends=CUDA_LIKE)
def a_graph_safe_state_is_shared(rig: Rig) -> None:
    """`graphsafe_set_state` makes two generators advance together, and `clone_state` does not."""
    first, second = torch.Generator(rig.card).manual_seed(7), torch.Generator(rig.card)
    second.graphsafe_set_state(first.graphsafe_get_state())
    apart = first.clone_state()
    drawn = _draw(second)
    expect("the offsets", (first.get_offset(), apart.get_offset()), (second.get_offset(), 0))
    expect("the clone's numbers", _draw(apart), drawn)
