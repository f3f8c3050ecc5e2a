"""Keeps the workers that share one model in step."""

from collections.abc import Callable
from typing import Any

from devsafe import DevsafeError


def gather(value: Any) -> list[Any]:
    """Each rank's value. If one of them is an error, all ranks raise it.

    The data-parallel replicas of a mixture of experts are in one group. Those of a dense model are not.
    """
    from torch.distributed import all_gather_object
    from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group

    values = [value]
    for group in (get_tp_group(), get_pcp_group(), get_pp_group(), get_dp_group()):
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            all_gather_object(gathered, values, group.cpu_group)
            values = [value for part in gathered for value in part]
    for value in values:
        if isinstance(value, DevsafeError):
            raise value
    return values


def explained(error: Exception, outcome: str) -> DevsafeError:
    """`error` with its outcome for the model, in a form that can be sent to other ranks."""
    if isinstance(error, DevsafeError):
        longer = type(error)(f"{error} {outcome}")
        vars(longer).update(vars(error))  # such as PeerGoneError.closed
        return longer
    return DevsafeError(f"vLLM raised {error!r}. {outcome}")


def on_every_rank(step: Callable[[], Any], outcome: str) -> list[Any]:
    """Each rank's result of `step`. If it fails on one, all raise, so that none is left waiting."""
    try:
        result = step()
    except Exception as error:
        result = explained(error, outcome)
    return gather(result)
