"""Sorting what the job's variables lead to: numbers, collections, arrays and generators."""

import math
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import generators, values
from .walker import MOST_VISITS, Members, Place, items, members, walk

Shape = tuple[int, ...]

MOST_ITEMS, MOST_KEYS, MOST_ARRAYS = 16, 64, 100
_DEPTH = 5
_MOST_VALUES = 1000
# A thread or a future, as of a save in the background, is nothing that a restart could have.
_WORK_IN_PROGRESS = ("threading", "concurrent.futures._base", "multiprocessing.context")
_EPOCH = re.compile(r"(^|\.)_?(cur_|current_)?(ep|epoch)(_?(idx|index|num|no|id))?$", re.IGNORECASE)


class BaseSurvey:
    """All that some variables lead to at this moment, each find under the shortest path to it.

    A framework overrides the methods that tell what a thing is.
    """

    def __init__(self, roots: Iterable[Place]) -> None:
        self.generators: dict[str, Any] = {}
        self.values: dict[str, Place] = {}
        """Scalars and containers. Of any other object, only its presence is recorded."""
        self.arrays: dict[str, Place] = {}
        self.left_out: list[Place] = []
        """Values and arrays beyond the most that are recorded."""
        known = set(map(id, self.global_generators().values()))
        self._places = list(walk(roots, self._parts, _DEPTH))
        for place in sorted(self._places, key=lambda place: "." in place.path):  # plain variables first
            thing = place.value
            if self.is_array(thing):
                self.arrays[place.path] = place
            elif self.is_generator(thing):
                if id(thing) not in known:
                    known.add(id(thing))
                    self.generators[f"var {place.path}"] = thing
            elif _is_value(place):
                if len(self.values) < _MOST_VALUES:
                    self.values[place.path] = place
                else:
                    self.left_out.append(place)

    def partly_seen(self) -> list[str]:
        """The variables that lead to more than was looked at, leaving aside the insides of a library's objects."""
        opened = {id(place.holder) for place in self._places if "." in place.path}
        exhausted = len(opened) >= MOST_VISITS
        cut = list(self.left_out)
        for place in self._places:
            if (place.own or exhausted) and self._is_cut(place.value, opened):
                cut.append(place)
        return sorted({place.path.partition(".")[0] for place in cut})

    def _is_cut(self, thing: Any, opened: set[int]) -> bool:
        parts = self._parts(thing)
        if parts and id(thing) not in opened:
            return True
        if self.is_array(thing) or not issubclass(type(thing), values.CONTAINERS):
            return False
        return values.length(thing) > (len(parts) or values.MOST_SHOWN_ITEMS)

    @property
    def epoch(self) -> int | None:
        """A guess by name, which only helps to choose where to kill."""
        counts = (place for place in self.values.values() if type(place.value) is int)
        return next((place.value for place in counts if _EPOCH.search(place.path)), None)

    def global_generators(self) -> dict[str, Any]:
        return generators.global_generators()

    def is_generator(self, thing: Any) -> bool:
        return generators.is_generator(thing)

    def is_array(self, thing: Any) -> bool:
        numpy = sys.modules.get("numpy")
        return numpy is not None and type(thing) is numpy.ndarray

    def members(self, thing: Any) -> Members:
        """What to go on to, from a thing that is no scalar, array or generator."""
        if issubclass(type(thing), dict):
            return members(thing, MOST_KEYS)
        return [] if is_plain(thing) else members(thing, MOST_ITEMS)

    def _parts(self, thing: Any) -> Members:
        is_end = values.is_scalar(thing) or self.is_array(thing) or self.is_generator(thing)
        return [] if is_end else self.members(thing)


def shaped_like_weights(floats: Mapping[str, Shape], groups: Sequence[Sequence[Shape]]) -> set[str]:
    """Those shaped like a matrix among the weights, the vectors kept beside such, and all the weights laid flat.

    Each of `groups` is one optimizer's weights. If there is no matrix among them, vectors count by themselves.
    """
    shapes = {shape for group in groups for shape in group}
    flat = {(sum(map(math.prod, group)),) for group in groups if len(group) > 1}
    matrices = {shape for shape in shapes if len(shape) > 1} or {shape for shape in shapes if math.prod(shape) > 1}
    found = {path for path, shape in floats.items() if shape in matrices}
    collections = {path.partition(".")[0] for path in found if "." in path}
    for path, shape in floats.items():
        if shape in flat or (shape in shapes and path.partition(".")[0] in collections):
            found.add(path)
    return found


def is_plain(thing: Any) -> bool:
    """True for a list or the like of scalars."""
    return type(thing) in (list, tuple, deque) and all(values.is_scalar(part) for _, part in items(thing, MOST_ITEMS))


def _is_value(place: Place) -> bool:
    """Of a library's, only a number, a list or a deque is. They keep a great many other values, which are settings."""
    kind: type = type(place.value)
    if not place.own:
        return kind in (int, float, list, deque)
    if kind.__module__ in _WORK_IN_PROGRESS:
        return False
    is_definition = kind is types.FunctionType or issubclass(kind, type)
    return not (is_definition and place.value.__name__ == place.key)
