"""The one reader and writer of random state: the generators of Python, NumPy, torch and each GPU.

A stream is a generator's name. The global ones are `python`, `numpy`, `torch`, `cuda` for the current GPU and `cuda:N`
for any other. A private generator's name starts with `var `.
"""

import ctypes
import hashlib
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch


def is_generator(thing: object) -> bool:
    """True if it is a generator that has a state. None of the object's own code runs."""
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    return issubclass(type(thing), kinds) and not issubclass(type(thing), random.SystemRandom)


def read(generator: Any) -> Any:
    """A copy of the generator's state, in its library's own form."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def write(generator: Any, state: Any) -> None:
    """Put back a state that `read` returned."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def global_generators() -> dict[str, Any]:
    """By stream. It neither imports NumPy nor starts CUDA, and the probe does not take their use for the job's."""
    generators = {"torch": torch.default_generator, "python": vars(random)["_inst"]}
    if numpy := sys.modules.get("numpy.random"):
        generators["numpy"] = numpy.mtrand._rand
    for stream, index in cuda_streams().items():
        generators[stream] = torch.cuda.default_generators[index]
    return generators


def cuda_streams() -> dict[str, int]:
    """The index of each GPU, by stream. Empty until CUDA has started."""
    if not torch.cuda.is_initialized():
        return {}
    return {cuda_stream(index): index for index in range(len(torch.cuda.default_generators))}


def cuda_stream(device: Any = "cuda") -> str:
    """The stream of a device, given as `torch.cuda.get_rng_state` takes it."""
    index = device if isinstance(device, int) else torch.device(device).index
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return "cuda" if index in (None, current) else f"cuda:{index}"


def snapshot(private: Mapping[str, Any]) -> dict[str, str]:
    """The digest of each global stream, and of each of these."""
    generators = global_generators() | dict(private)
    return {stream: digest(read(generator)) for stream, generator in generators.items() if _is_readable(generator)}


def digest(state: Any) -> str:
    """Of a state that `read` returned."""
    if isinstance(state, tuple):  # Python's: a version, the words, and a spare normal value
        return f"{hash(state[1]) % 2**64:016x}"
    return hashlib.blake2b(_bytes(state), digest_size=8).hexdigest()


def _is_readable(generator: Any) -> bool:
    """A forked loader worker cannot use CUDA."""
    on_gpu = isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    return not on_gpu or torch.cuda.is_initialized()


def _bytes(state: Any) -> bytes:
    if isinstance(state, torch.Tensor):
        state = state.cpu().contiguous()
        return ctypes.string_at(state.data_ptr(), state.nbytes)
    if isinstance(state, dict):
        return b"".join(map(_bytes, state.values()))
    return state.tobytes() if hasattr(state, "tobytes") else repr(state).encode()
