"""The entry point runs in every vLLM process of anyone who has devsafe installed."""

import subprocess
import sys

import pytest
import torch
import vllm
from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.plugins import load_general_plugins

from devsafe import DevsafeError
from devsafe.integrations.vllm import register
from tests.processes import ROOT


def test_without_weight_transfer_the_plugin_is_silent_and_imports_no_framework():
    program = """
import sys
from devsafe.integrations.vllm import register
register()
print(sorted({"torch", "vllm"} & sys.modules.keys()))
"""
    # -S and -E hide the installed packages.
    done = subprocess.run(
        [sys.executable, "-S", "-E", "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize("release", ["0.31.0", "0.36.0"])
def test_another_release_is_refused_only_when_the_back_end_is_chosen(monkeypatch, release):
    monkeypatch.setattr(vllm, "__version__", release)
    load_general_plugins()
    register()  # vLLM may load a plugin twice.
    config = WeightTransferConfig(backend="devsafe")
    with pytest.raises(DevsafeError, match=rf"needs vLLM 0\.32 to 0\.35, not {release}"):
        WeightTransferEngineFactory.create_engine(config, None, torch.device("cpu"), torch.nn.Identity())
