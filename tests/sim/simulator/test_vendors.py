"""NVML and torch_npu, also in programs that reach for them before they import torch."""

import pytest

from tests.processes import run_script


def test_nvml_sees_every_card_and_process_without_torch(tmp_path):
    program = """
        import os, subprocess, sys, pytest
        import pynvml

        holder = '''if True:
            import torch
            x = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
            print(torch.cuda.get_device_properties(0).uuid, flush=True)
            input()
        '''
        os.environ["CUDA_VISIBLE_DEVICES"] = "2"
        child = subprocess.Popen([sys.executable, "-c", holder], stdin=-1, stdout=-1, text=True)
        uuid = "GPU-" + child.stdout.readline().strip()
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        assert [pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards] == [0, 0, 1 << 20]
        assert pynvml.nvmlDeviceGetMemoryInfo(cards[2], pynvml.nvmlMemory_v2).free == 7 << 20
        assert pynvml.nvmlDeviceGetUUID(cards[2]) == uuid
        assert pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid)) == 2
        address = pynvml.nvmlDeviceGetPciInfo(cards[1]).busId
        assert pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByPciBusId(address)) == 1
        assert pynvml.nvmlDeviceGetCudaComputeCapability(cards[0]) == (8, 0)
        assert pynvml.nvmlDeviceGetP2PStatus(cards[0], cards[1], 0) == pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(cards[2])
        assert [(process.pid, process.usedGpuMemory) for process in processes] == [(child.pid, 1 << 20)]
        child.communicate("\\n")
        assert pynvml.nvmlDeviceGetComputeRunningProcesses(cards[2]) == []
        with pytest.raises(pynvml.NVMLError_InvalidArgument):
            pynvml.nvmlDeviceGetHandleByIndex(3)
        with pytest.raises(pynvml.NVMLError_NotSupported):
            pynvml.nvmlDeviceGetFanSpeed(cards[0])
        pynvml.nvmlShutdown()
        assert "torch" not in sys.modules
    """
    run_script(tmp_path, program, sim="--devices 3 --memory 8MiB --no-peer-access", fresh=True)


def test_torchs_own_paths_to_nvml(tmp_path):
    program = """
        import os, torch, devsafe.sim

        os.environ["CUDA_VISIBLE_DEVICES"] = f"GPU-{devsafe.sim.stats()[1].uuid[:8]}"
        assert torch.cuda._device_count_nvml() == 1 and not torch.cuda.is_initialized()
        x = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.device_memory_used() == 1 << 20
        assert torch.cuda.list_gpu_processes().split()[:5] == ["GPU:1", "process", str(os.getpid()), "uses", "1.000"]
    """
    run_script(tmp_path, program, sim="")


TORCH_NPU = """
    import pytest
    import torch_npu
    import torch
    from torch_npu import npu_fusion_attention
    from torch_npu.npu import amp, set_device

    set_device(1)
    assert torch_npu.npu is torch.npu and torch.ones(1).npu().device == torch.device("npu:1")
    assert torch_npu.get_npu_format(torch.ones(1).npu()) == 2
    with amp.autocast():
        assert (torch.ones(2, 2).npu() @ torch.ones(2, 2).npu()).dtype == torch.float16
    with pytest.raises(NotImplementedError, match="cannot be simulated"):
        npu_fusion_attention()
    with pytest.raises(ImportError, match="cannot be simulated"):
        from torch_npu.contrib import transfer_to_npu
"""


@pytest.mark.parametrize("installed", [False, True])
def test_torch_npu_is_a_stand_in_that_says_what_it_hides(tmp_path, installed):
    if installed:
        (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so')")
    said = run_script(tmp_path, TORCH_NPU, sim="--backend npu", fresh=installed).stderr
    notice = (
        f"devsafe: torch_npu is the simulator's stand-in, and not the package at {tmp_path}/torch_npu.py\n"
    )
    assert said == (notice if installed else "")


def test_other_machines_have_neither(tmp_path):
    program = """
        import ctypes, importlib.util, torch

        assert importlib.util.find_spec("torch_npu") is None
        assert ctypes.CDLL.__init__.__code__.co_filename == ctypes.__file__
    """
    run_script(tmp_path, program, sim="--backend mps")
