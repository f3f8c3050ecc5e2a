"""Each notebook's own things to try, in its released package."""

import pytest

from tests.notebooks import kernels
from tests.notebooks.cells import assert_verdict_follows, faulty, opening

# For each notebook: an edit of the faulty cell that fixes it, and a parameter that makes it harmless.
TRIALS = {
    "02": (
        {"serialize(tensor)": "serialize(devsafe.share(tensor))", "recv())": "recv()).open()"},
        "receiver_mask = '3,2,1,0'",
    ),
    "03": (
        {"return batch ": 'return devsafe.move(batch, device, skip="rollout_routed_experts") '},
        "path = 'native'",
    ),
    "04": ({'reply.to("cpu")': 'devsafe.move(reply, "cpu")'}, "backend = 'cuda'"),
    "05": ({"reader.load_some_hf_weight([name])": "devsafe.load(folder, keys=[name])"}, "noset = False"),
    "08": ({"fsdp_utils.offload_fsdp_model_to_cpu(model)": "model.cpu()"}, "release = '0.9.0'"),
}


@pytest.mark.parametrize("number", TRIALS)
def test_the_verdict_follows_the_cell_and_the_parameters(number, tmp_path):
    with kernels.kernel(tmp_path) as kernel:
        assert_verdict_follows(kernel, number, *TRIALS[number])


def test_hardware_uses_the_machine_that_the_notebook_is_on(tmp_path):
    with kernels.kernel(tmp_path, sim="--devices 1") as kernel:
        # The parameter says npu, on which this release fails. The machine is CUDA, on which it does not.
        kernel.passes(opening("04", "hardware = True"))
        shown = kernel.passes(faulty("04"))
        assert "bug absent: 0 of 4" in shown and "around this notebook" in shown

        kernel.passes(opening("03", "hardware = True"))
        shown = kernel.passes(faulty("03"))
        assert "loss.py:659" in shown and "cuda:0 and cpu" in shown and "around this notebook" in shown
