"""The random state of a torch job: the generators of Python, NumPy, torch and each GPU.

A stream is a generator's name. The global ones are `python`, `numpy`, `torch`, `cuda` for the current GPU and `cuda:N`
for any other. A private generator's name starts with `var `.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from .. import generators


def is_generator(thing: object) -> bool:
    """True if it is a generator that has a state. None of the object's own code runs."""
    return issubclass(type(thing), torch.Generator) or generators.is_generator(thing)


def read(generator: Any) -> Any:
    """A copy of the generator's state, in its library's own form."""
    return generator.get_state() if isinstance(generator, torch.Generator) else generators.read(generator)


write = generators.write


def global_generators() -> dict[str, Any]:
    """By stream. It neither imports NumPy nor starts CUDA, and the probe does not take their use for the job's."""
    found = {"torch": torch.default_generator, **generators.global_generators()}
    for stream, index in cuda_streams().items():
        found[stream] = torch.cuda.default_generators[index]
    return found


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
    every = global_generators() | dict(private)
    return {stream: digest(read(generator)) for stream, generator in every.items() if _is_readable(generator)}


def digest(state: Any) -> str:
    """Of a state that `read` returned."""
    if isinstance(state, torch.Tensor):
        state = state.cpu().contiguous()
        state = ctypes.string_at(state.data_ptr(), state.nbytes)
    return generators.digest(state)


def _is_readable(generator: Any) -> bool:
    """A forked loader worker cannot use CUDA."""
    on_gpu = isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    return not on_gpu or torch.cuda.is_initialized()
