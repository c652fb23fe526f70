"""The versions and settings in force."""

from typing import Any

import torch

from ..environment import common_environment

_LIBRARIES = ("torch", "numpy", "transformers", "accelerate", "lightning", "deepspeed", "triton", "torchdata")


def environment() -> dict[str, Any]:
    found = common_environment(_LIBRARIES)
    if torch.cuda.is_initialized():
        found |= {"cuda": str(torch.version.cuda), "gpu": torch.cuda.get_device_name()}
    return found | {
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
    }
