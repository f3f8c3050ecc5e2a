"""Run a command on a simulated accelerator."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from devsafe._tools.cli._command import execute, holding_signals

OPTIONS = ("backend", "devices", "memory", "platform", "peer_access", "late", "seed", "context")


def add_arguments(parser: argparse.ArgumentParser, late: int = 1) -> None:
    parser.set_defaults(default_late=late)
    group = parser.add_argument_group("the simulated machine")
    group.add_argument("--backend", metavar="B", help="cuda (default), npu or mps")
    group.add_argument("--devices", metavar="N", type=int, help="number of GPUs (default 2)")
    group.add_argument("--memory", metavar="SIZE", help="capacity of each GPU (default 16GiB)")
    group.add_argument("--platform", metavar="P", help="linux (default), wsl2 or container")
    group.add_argument(
        "--no-peer-access",
        dest="peer_access",
        action="store_false",
        default=None,
        help="GPUs cannot map each other's memory",
    )
    group.add_argument(
        "--late",
        metavar="FRACTION",
        type=float,
        help=f"fraction of GPU work that is delayed until something waits for it (default {late})",
    )
    group.add_argument("--seed", metavar="N", type=int, help="picks which work is delayed (default 0)")
    group.add_argument(
        "--context", metavar="SIZE", help="what a process takes on each GPU it uses (default 0)"
    )
    parser.add_argument(
        "command", nargs="+", metavar="COMMAND", help="the program and its arguments, after --"
    )


def _given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}


def wanted(args: argparse.Namespace) -> bool:
    return bool(_given(args))


@contextlib.contextmanager
def simulated(args: argparse.Namespace, env: MutableMapping[str, str]) -> Iterator[None]:
    """Hold a machine, which processes started with `env` join."""
    if sys.platform != "linux":
        args.parser.error("The simulator runs on Linux only. Use WSL2, a container or a virtual machine.")
    from devsafe.sim.model.machine import Machine, Spec

    try:
        machine = Machine.create(Spec.of(**{"late": args.default_late, **_given(args)}))
    except ValueError as error:
        args.parser.error(str(error))
    machine.advertise(env)
    try:
        yield
    finally:
        os.close(machine.fd)


def run(args: argparse.Namespace) -> int:
    env = dict(os.environ)
    with holding_signals() as signals, simulated(args, env):
        return execute(args.command, env, signals)
