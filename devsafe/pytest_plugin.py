"""`pytest --devsafe-sim=cuda:2 --devsafe-check`. Without those options it does nothing, and imports nothing."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devsafe")
    group.addoption(
        "--devsafe-sim",
        metavar="BACKEND[:N]",
        help="run on N simulated cards (default 2) of cuda, npu or mps",
    )
    group.addoption(
        "--devsafe-check", action="store_true", help="fail a test in which the sanitizer finds a fault"
    )


# A conftest.py may ask torch for its devices as it is imported, so the simulator comes before those.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _simulate(early_config.known_args_namespace.devsafe_sim)


def pytest_configure(config: pytest.Config) -> None:
    _simulate(config.getoption("devsafe_sim"))
    if config.getoption("devsafe_check"):
        config.pluginmanager.import_plugin("devsafe.sanitizer.pytest_check")


def pytest_report_header(config: pytest.Config) -> str | None:
    machine = config.getoption("devsafe_sim")
    return f"devsafe: the accelerator is simulated ({machine})" if machine else None


def _simulate(option: str | None) -> None:
    if option is None:
        return
    from devsafe import sim

    backend, _, count = option.partition(":")
    if count and not count.isdecimal():
        raise pytest.UsageError(
            f"--devsafe-sim={option}: give a backend and a number of cards, such as cuda:2."
        )
    try:
        sim.install(backend, devices=int(count or 2))
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"--devsafe-sim={option}: {error}") from None
