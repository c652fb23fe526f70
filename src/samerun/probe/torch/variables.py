"""State that only the user's variables lead to: private generators, copies of the weights, and plain numbers.

`gc` would not do: it cannot see a torch.Generator, and gives no names.
"""

import contextlib
import functools
import itertools
import random
import re
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from ..sites import is_users, stack

_DEPTH = 4
_MOST_ITEMS = 16
_MOST_OBJECTS = 2000
_MOST_NUMBERS = 200
_BARREN = (torch.Tensor, type, str, bytes, int, float, type(None), torch.optim.Optimizer)
_MODULES_OWN = frozenset(vars(torch.nn.Module()))
_EPOCH = re.compile(r"(^|\.)_?(cur_|current_)?(ep|epoch)(_?(idx|index|num|no|id))?$", re.IGNORECASE)


def user_variables() -> dict[str, Any]:
    """The variables of the user's running functions; an inner one hides an outer one of the same name."""
    variables: dict[str, Any] = {}
    for frame in stack():
        if is_users(frame.f_code.co_filename):
            variables = {**frame.f_globals, **frame.f_locals, **variables}
    return variables


class Survey:
    """Searches outwards from some variables, and names each find by the shortest path to it."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.generators: dict[str, Any] = {}
        self.collections: dict[str, dict[Any, torch.Tensor]] = {}
        self.vectors: dict[str, torch.Tensor] = {}
        self.numbers: dict[str, int | float] = {}
        kinds: tuple[type, ...] = (torch.Generator, random.Random)
        seen = {id(torch.default_generator), id(vars(random)["_inst"])}
        if numpy := sys.modules.get("numpy.random"):
            kinds += (numpy.Generator, numpy.RandomState)
            seen.add(id(numpy.mtrand._rand))
        queue = [(name, variables[name], 1) for name in sorted(variables) if not name.startswith("__")]
        for path, value, depth in itertools.islice(queue, _MOST_OBJECTS):
            # `isinstance` would ask the object for its class, which a proxy may answer by running code.
            kind = type(value)
            if kind in (int, float, bool) and len(self.numbers) < _MOST_NUMBERS:
                self.numbers[path] = value
            if _is_vector(value):
                self.vectors[path] = value
            if id(value) in seen or issubclass(kind, _BARREN):
                continue
            seen.add(id(value))
            if issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom):
                self.generators[f"var {path}"] = value
            elif tensors := _all_tensors(value):
                self.collections[path] = tensors
            elif depth < _DEPTH:
                queue += [(f"{path}.{key}", part, depth + 1) for key, part in _parts(value) if _worth(part, depth)]

    @property
    def epoch(self) -> int | None:
        return next((n for name, n in self.numbers.items() if type(n) is int and _EPOCH.search(name)), None)

    def copies(self, weights: Iterable[torch.Tensor], live: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The tensors of each dict, list or flat vector that mirrors the weights, as a hand-written average does."""
        shapes = [weight.shape for weight in weights]
        total = sum(shape.numel() for shape in shapes)
        vectors = {path: vector for path, vector in self.vectors.items() if len(vector) == total and len(shapes) > 1}
        if not self.collections and not vectors:
            return {}
        known, addresses = set(shapes), set(map(_address, live))
        found = {path: vector for path, vector in vectors.items() if _address(vector) not in addresses}
        for path, tensors in self.collections.items():
            alike = {key: t for key, t in tensors.items() if not t.is_nested and t.shape in known}
            own = {key: t for key, t in alike.items() if _address(t) not in addresses}
            varied = 2 * len({tensor.shape for tensor in own.values()}) > len(known)
            if varied and len(shapes) / 2 <= len(own) <= 8 * len(shapes):
                addresses.update(map(_address, own.values()))
                for place, (key, tensor) in enumerate(own.items()):
                    found[f"{path}.{key if isinstance(key, str) else place}"] = tensor
        return found


def _address(tensor: Any) -> int:
    try:
        return int(getattr(tensor, "_local_tensor", tensor).data_ptr())
    except (RuntimeError, ValueError):  # it has no memory of its own
        return id(tensor)


def _is_vector(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.is_nested and value.dim() == 1 and value.is_floating_point()


def _worth(part: Any, depth: int) -> bool:
    if type(part) is types.FunctionType:
        return part.__closure__ is not None
    return type(part) not in _BARREN or _is_vector(part) or (depth < 3 and type(part) in (int, float, bool))


def _all_tensors(value: Any) -> dict[Any, torch.Tensor]:
    if type(value) not in (dict, OrderedDict, defaultdict, list, tuple) or not 0 < len(value) < 10_000:
        return {}
    items = list(value.values() if isinstance(value, dict) else value)  # another thread may be changing it
    if not all(issubclass(type(item), torch.Tensor) for item in items):
        return {}
    return dict(value) if isinstance(value, dict) else dict(enumerate(value))


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Read through the built-in types' own methods, so that none of the user's code runs."""
    kind = type(value)
    if kind is types.GeneratorType:
        return list(value.gi_frame.f_locals.items()) if value.gi_frame else ()
    if kind is types.FunctionType:
        return _enclosed(value) if is_users(value.__code__.co_filename) else ()
    if kind is functools.partial:
        return [*enumerate(value.args), *value.keywords.items()]
    return _items(value) if kind in (dict, list, tuple) else _items(value) + _attributes(value)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(value), dict):
        first = list(itertools.islice(dict.items(value), 4 * _MOST_ITEMS))
        return [(key, part) for key, part in first if type(key) in (str, int)]
    for base in (list, tuple):
        if issubclass(type(value), base):
            first = list(enumerate(itertools.islice(base.__iter__(value), _MOST_ITEMS)))
            return [(key, part) for key, part in first if type(part) not in _BARREN]
    return []


def _enclosed(function: types.FunctionType) -> list[tuple[str, Any]]:
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found.append((name, cell.cell_contents))
    return found


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    kind: type = type(value)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        attributes = {}
    if issubclass(kind, types.ModuleType) and not is_users(attributes.get("__file__") or "<frozen"):
        return []
    attributes = dict(attributes)
    if issubclass(kind, torch.nn.Module):
        attributes = attributes.get("_modules", {}) | {k: v for k, v in attributes.items() if k not in _MODULES_OWN}
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return [(key, part) for key, part in attributes.items() if not str(key).startswith("__")]


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if type(member) is types.MemberDescriptorType]
