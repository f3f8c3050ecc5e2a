"""The `devsafe` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
from collections.abc import Sequence

import devsafe

SUBCOMMANDS = ("run-all", "sim", "check", "doctor", "status")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="devsafe", description=devsafe.__doc__)
    parser.add_argument("--version", action="version", version=f"devsafe {devsafe.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in SUBCOMMANDS:
        module = importlib.import_module(f"devsafe._tools.cli.{name.replace('-', '_')}")
        summary = (module.__doc__ or "").splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run, parser=subparser)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
