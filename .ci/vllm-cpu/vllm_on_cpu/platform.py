from pathlib import Path

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


class TestCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(Path(__file__).with_name("kernels.so"))

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # On x86 vLLM demands triton-cpu; any other architecture gets its model runner that needs no Triton.
        return CpuArchEnum.OTHER
