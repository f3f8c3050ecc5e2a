"""WeightScheme in TorchRL's own collectors, on simulated cards and under the sanitizer."""

import sys

from tests.processes import run


def drive(program, folder, machine=None):
    command = ["-m", "tests.sim.integrations.collectors", program]
    if machine:
        command = ["-m", "devsafe", "check", "--late=1", *machine.split(), "--", sys.executable, *command]
    run(*command, env={"DEVSAFE_SHM_DIR": str(folder)}, timeout=120)


def test_every_kind_of_update_on_two_cards_where_ipc_gives_zeros(tmp_path):
    drive("every_kind_of_update", tmp_path, "--platform wsl2 --devices 2")


def test_an_asynchronous_collector_on_mps_whose_factory_builds_on_the_cpu(tmp_path):
    drive("asynchronous", tmp_path, "--backend mps --devices 1")


def test_a_factory_alone_and_a_second_scheme(tmp_path):
    drive("factory_alone", tmp_path)
