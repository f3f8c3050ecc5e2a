"""`pytest --devsafe-sim=cuda:2 --devsafe-check`. Without those options it does nothing, and imports nothing."""

import argparse
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devsafe")
    group.addoption(
        "--devsafe-sim",
        metavar="BACKEND[:N]",
        help="run on N simulated GPUs (default 2) of cuda, npu or mps",
    )
    group.addoption("--devsafe-memory", metavar="SIZE", help="capacity of each simulated GPU (default 16GiB)")
    group.addoption("--devsafe-platform", metavar="P", help="linux (default), wsl2 or container")
    group.addoption(
        "--devsafe-check", action="store_true", help="fail a test in which the sanitizer finds a fault"
    )


# A conftest.py may ask torch for its devices as it is imported, so the simulator comes before those.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _simulate(early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _simulate(config.option)
    if config.getoption("devsafe_check"):
        config.pluginmanager.import_plugin("devsafe._tools.pytest_check")


def pytest_report_header(config: pytest.Config) -> str | None:
    if config.option.devsafe_sim is None:
        return None
    machine = ", ".join([config.option.devsafe_sim, *_settings(config.option).values()])
    return f"devsafe: the accelerator is simulated ({machine})"


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    given = {"memory": options.devsafe_memory, "platform": options.devsafe_platform}
    return {name: value for name, value in given.items() if value is not None}


def _simulate(options: argparse.Namespace) -> None:
    machine, settings = options.devsafe_sim, _settings(options)
    given = [f"--devsafe-{name}={value}" for name, value in settings.items()]
    if machine is None:
        if given:
            raise pytest.UsageError(f"{given[0]} describes a simulated machine. Add --devsafe-sim=cuda:2.")
        return
    from devsafe import sim

    backend, _, count = machine.partition(":")
    if count and not count.isdecimal():
        raise pytest.UsageError(
            f"--devsafe-sim={machine}: give a backend and a number of GPUs, such as cuda:2."
        )
    try:
        sim.install(backend, devices=int(count or 2), **settings)
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"{' '.join([f'--devsafe-sim={machine}', *given])}: {error}") from None
