"""Which calls give a process a context on a GPU, which takes memory there until the process ends."""

from concurrent.futures import ThreadPoolExecutor

import torch

from devsafe._tools.verify.checks import check, expect
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

# Run in this order in one new process. Each must leave it with no context.
HARMLESS = (
    "torch.cuda.is_available()",
    "torch.cuda.device_count()",
    "torch.cuda.init()",
    "torch.cuda.get_device_properties(0)",
    "torch.cuda.memory_allocated(0)",
    "torch.cuda.manual_seed_all(0)",
    "torch.cuda.empty_cache()",
)
COSTLY = (
    "torch.cuda.set_device(0)",
    "torch.cuda.synchronize()",
    "torch.cuda.mem_get_info()",
    "torch.ones(1).pin_memory()",
)


def _contexts_after(statement: str) -> list[int]:
    exec(statement, {"torch": torch})
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


@check(backends=("cuda",))
def asking_about_a_card_makes_no_context(rig: Rig) -> None:
    """Counting GPUs, reading their properties and seeding them make no context."""
    with peer() as other:
        for statement in HARMLESS:
            expect(f"the GPUs with a context after {statement}", other.call(_contexts_after, statement), [])


@check(COSTLY, backends=("cuda",))
def a_call_with_no_card_tensor_makes_a_context(rig: Rig, statement: str) -> None:
    """Selecting a GPU, waiting for it, asking for its free memory and pinning each make a context."""
    with peer() as other:
        expect("the GPUs with a context", other.call(_contexts_after, statement), [0])


@check(backends=("cuda",), cards=2)
def working_on_another_card_leaves_the_first_alone(rig: Rig) -> None:
    """A tensor on GPU 1 makes no context on GPU 0, which is current."""
    with peer() as other:
        statement = "torch.ones(1, device='cuda:1').add(1).item()"
        expect("the GPUs with a context", other.call(_contexts_after, statement), [1])


def _wait_in_a_thread(selects: bool) -> None:
    torch.cuda.set_device(1)
    event = torch.cuda.current_stream().record_event()
    with ThreadPoolExecutor(1) as thread:
        if selects:
            thread.submit(torch.cuda.set_device, 1).result()
        thread.submit(event.synchronize).result()


@check(("at once", "after set_device"), backends=("cuda",), cards=2)
def a_new_thread_waits_on_the_first_card(rig: Rig, when: str) -> None:
    """A wait for an event in a new thread makes a context on GPU 0, unless the thread has selected a GPU."""
    with peer() as other:
        other.call(_wait_in_a_thread, when != "at once")
        expected = [0, 1] if when == "at once" else [1]
        expect("the GPUs with a context", other.call(_contexts_after, "pass"), expected)
