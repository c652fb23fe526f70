"""Digests of random streams: the global generators, and private ones, whose names start with `var `."""

import ctypes
import hashlib
import random
import sys
from typing import Any

import torch


def snapshot(private: dict[str, Any]) -> dict[str, str]:
    # The modules' own functions are avoided, because we watch who calls them.
    generators = {"torch": torch.default_generator, "python": vars(random)["_inst"]}
    if numpy := sys.modules.get("numpy.random"):
        generators["numpy"] = numpy.mtrand._rand
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return {name: _digest(generator) for name, generator in (generators | private).items()}


def _digest(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return f"{hash(generator.getstate()[1]) % 2**64:016x}"
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
    else:
        state = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(False)
    return hashlib.blake2b(_bytes(state), digest_size=8).hexdigest()


def _bytes(state: Any) -> bytes:
    if isinstance(state, torch.Tensor):
        return ctypes.string_at(state.data_ptr(), state.nbytes)
    if isinstance(state, dict):
        return b"".join(map(_bytes, state.values()))
    return state.tobytes() if hasattr(state, "tobytes") else repr(state).encode()
