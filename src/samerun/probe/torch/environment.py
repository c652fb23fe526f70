"""The versions and settings in force."""

import os
import sys
from typing import Any

import torch

# Only variables about arithmetic are kept: others may hold secrets.
_SETTINGS = ("CUBLAS", "CUDA_", "CUDNN", "NCCL_", "NVTE_", "XLA_", "OMP_", "MKL_", "OPENBLAS_", "PYTHONHASHSEED")
_LIBRARIES = ("torch", "numpy", "transformers", "accelerate", "lightning", "deepspeed", "triton", "torchdata")


def environment() -> dict[str, Any]:
    found = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    found |= {"python": sys.version.split()[0], "machine": os.uname().machine}
    found |= {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    if torch.cuda.is_initialized():
        found |= {"cuda": str(torch.version.cuda), "gpu": torch.cuda.get_device_name()}
    return found | {
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
    }
