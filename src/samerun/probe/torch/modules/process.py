"""This process's rank, settings and random state."""

import os
from typing import Any

import numpy as np
import torch

from ...modules.values import Array
from ..environment import environment


def describe_process() -> dict[str, Any]:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed else int(os.environ.get("RANK") or 0)
    world = torch.distributed.get_world_size() if distributed else int(os.environ.get("WORLD_SIZE") or 1)
    settings = environment() | {"float32 matmul precision": "tf32" if uses_tf32() else "highest"}
    return {"rank": rank, "world": world, "environment": settings}


def uses_tf32() -> bool:
    """True if a GPU may round float32 to ten bits in matrix products."""
    try:
        return torch.cuda.is_initialized() and bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:  # the newer setting is in use
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def read_random_state() -> Array:
    return np.concatenate([generator.get_state().numpy() for generator in _generators()])


def write_random_state(state: Array) -> None:
    for generator in _generators():
        size = len(generator.get_state())
        generator.set_state(torch.from_numpy(state[:size].copy()))
        state = state[size:]


def _generators() -> list[torch.Generator]:
    """Those that dropout draws from."""
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]
