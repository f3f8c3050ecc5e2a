"""What a simulated GPU says that it is. The figures are an A100's, which every framework has a path for."""

import uuid
from dataclasses import dataclass

from devsafe.sim.model.machine import Spec

CUDA_VERSION = (13, 0)
CUDNN_VERSION = 91300
DRIVER_VERSION = "580.65.06"
NCCL_VERSION = (2, 28, 9)


@dataclass(frozen=True)
class Properties:
    """The fields of `torch.cuda.get_device_properties`. Clocks are in kHz."""

    name: str
    uuid: uuid.UUID
    total_memory: int
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 163 * 2**10
    shared_memory_per_multiprocessor: int = 164 * 2**10
    L2_cache_size: int = 40 * 2**20
    warp_size: int = 32
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    xcc_count: int = 1

    @classmethod
    def of(cls, spec: Spec, card: int) -> "Properties":
        return cls(f"devsafe simulated {spec.backend}", uuid.UUID(spec.uuid(card)), spec.memory, card)

    @property
    def gcnArchName(self) -> str:
        return self.name  # as in torch's CUDA build
