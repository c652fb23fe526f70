"""State that only the job's variables lead to: numbers, collections, arrays, generators and copies of the weights."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ..sites import is_users, stack
from ..survey import MOST_ARRAYS, MOST_ITEMS, MOST_KEYS, BaseSurvey, is_plain, shaped_like_weights
from ..walker import Members, Place, items, members, walk
from . import keras, random_state

_MOST_ARRAYS_IN_A_COLLECTION = 10_000
_LARGEST_CONVERTED_BYTES = 1 << 20
_MODULES_OWN = frozenset(vars(torch.nn.Module()))
_OPTIMIZERS_OWN = ("state", "param_groups", "defaults")


class TorchSurvey(BaseSurvey):
    """Its `arrays` are tensors and NumPy's arrays."""

    def __init__(self, roots: Iterable[Place]) -> None:
        super().__init__(roots)
        self.generators |= keras.seed_generators()

    def global_generators(self) -> dict[str, Any]:
        return random_state.global_generators()

    def is_generator(self, thing: Any) -> bool:
        return random_state.is_generator(thing)

    def is_array(self, thing: Any) -> bool:
        return _is_array(thing)

    def members(self, thing: Any) -> Members:
        kind = type(thing)
        if keras.is_layer(thing) or kind.__module__.startswith("keras.src.optimizers"):
            return []
        if issubclass(kind, torch.nn.Module):
            own = [(key, part) for key, part in members(thing, 0) if key not in _MODULES_OWN]
            is_stock = kind.__module__.startswith("torch.nn")  # it keeps little but its sizes
            kept = [(key, part) for key, part in own if not (is_stock and type(part) in (int, tuple, list))]
            return [*vars(thing).get("_modules", {}).items(), *kept]
        if issubclass(kind, torch.optim.Optimizer):
            return [(key, part) for key, part in members(thing, 0) if key not in _OPTIMIZERS_OWN]
        if _is_collection_of_arrays(thing):
            entries = items(thing, _MOST_ARRAYS_IN_A_COLLECTION)
            return [(key if type(key) in (str, int) else index, part) for index, (key, part) in enumerate(entries)]
        return super().members(thing)

    def tensors(self, groups: list[list[Any]], live: Iterable[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arrays that mirror weights, and the first few others, as tensors. None shares memory with `live` ones.

        Each of `groups` is one optimizer's weights.
        """
        taken, found = set(map(_address, live)), {}
        for place in sorted(self.arrays.values(), key=_precedence):
            tensor = _as_tensor(place.value)
            if tensor is not None and _address(tensor) not in taken:
                taken.add(_address(tensor))
                found[place.path] = tensor
        floats = {path: tensor.shape for path, tensor in found.items() if tensor.is_floating_point()}
        mirrors = shaped_like_weights(floats, [[weight.shape for weight in group] for group in groups])
        others = [path for path in self.arrays if path in found and path not in mirrors]
        self.left_out += [self.arrays[path] for path in others[MOST_ARRAYS:]]
        return {path: found[path] for path in found if path in mirrors}, {
            path: found[path] for path in others[:MOST_ARRAYS]
        }


def _precedence(place: Place) -> tuple[bool, bool]:
    """An item of a collection keeps its name there, although a loop's variable may still be bound to it."""
    return not place.lasting, not _is_collection_of_arrays(place.holder)


def batch_places() -> dict[str, Place]:
    """Where a batch may be: in the variables of any running function, since targets are seldom a model's inputs."""
    found: dict[str, Place] = {}
    for frame in stack():
        code = frame.f_code
        if frame.f_globals.get("__name__", "").startswith(__name__.partition(".")[0]):
            continue
        roots = [Place(f"{code.co_name}.{name}", value, frame, name) for name, value in frame.f_locals.items()]
        for place in walk(roots, lambda thing: items(thing, MOST_KEYS), 3):
            is_indices = is_users(code.co_filename) and type(place.value) is list and is_plain(place.value)
            if is_indices or (_is_array(place.value) and not getattr(place.value, "requires_grad", False)):
                found.setdefault(place.path, place)
    return found


def size_of(thing: Any) -> int | None:
    """An array's bytes. None for anything else."""
    tensor = _as_tensor(thing) if _is_array(thing) else None
    return None if tensor is None else int(tensor.numel() * tensor.element_size())


def _is_collection_of_arrays(thing: Any) -> bool:
    first = items(thing, MOST_ITEMS) if issubclass(type(thing), dict | list | tuple) else []
    return bool(first) and all(_is_array(part) for _, part in first)


def _is_array(thing: Any) -> bool:
    # `isinstance` would ask the object for its class, which a proxy may answer by running code.
    kind, numpy = type(thing), sys.modules.get("numpy")
    return issubclass(kind, torch.Tensor) or (numpy is not None and kind is numpy.ndarray)


def _as_tensor(array: Any) -> Any:
    """None if it has no plain shape, or holds no numbers."""
    if isinstance(array, torch.Tensor):
        return None if array.is_nested or torch.nn.parameter.is_lazy(array) else array
    if not (array.flags.writeable and array.flags.c_contiguous):
        if array.nbytes > _LARGEST_CONVERTED_BYTES:
            return None
        array = array.copy()
    with contextlib.suppress(TypeError, ValueError):
        return torch.from_numpy(array)
    return None


def _address(tensor: Any) -> int:
    try:
        return int(getattr(tensor, "_local_tensor", tensor).data_ptr())
    except (RuntimeError, ValueError):  # it has no memory of its own
        return id(tensor)
