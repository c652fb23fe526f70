"""Sorting what the job's variables lead to: numbers, collections, arrays and generators."""

import re
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

from . import generators, values
from .walker import Members, Place, items, members, walk

MOST_ITEMS, MOST_KEYS, MOST_ARRAYS = 16, 64, 100
_DEPTH = 5
_MOST_VALUES = 1000
_EPOCH = re.compile(r"(^|\.)_?(cur_|current_)?(ep|epoch)(_?(idx|index|num|no|id))?$", re.IGNORECASE)


class BaseSurvey:
    """All that some variables lead to at this moment, each find under the shortest path to it.

    A framework overrides the methods that tell what a thing is.
    """

    def __init__(self, roots: Iterable[Place]) -> None:
        self.generators: dict[str, Any] = {}
        self.values: dict[str, Place] = {}
        """Scalars and containers."""
        self.arrays: dict[str, Place] = {}
        known = set(map(id, self.global_generators().values()))
        places = walk(roots, self._parts, _DEPTH)
        for place in sorted(places, key=lambda place: "." in place.path):  # plain variables first
            thing = place.value
            if self.is_array(thing):
                self.arrays[place.path] = place
            elif values.is_scalar(thing) or issubclass(type(thing), values.CONTAINERS):
                if len(self.values) < _MOST_VALUES and (place.own or _may_count(thing)):
                    self.values[place.path] = place
            elif self.is_generator(thing) and id(thing) not in known:
                known.add(id(thing))
                self.generators[f"var {place.path}"] = thing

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


def is_plain(thing: Any) -> bool:
    """True for a list or the like of scalars."""
    return type(thing) in (list, tuple) and all(values.is_scalar(part) for _, part in items(thing, MOST_ITEMS))


def _may_count(thing: Any) -> bool:
    """True for a number, or a list or deque. Libraries keep a great many other values, which are settings."""
    return type(thing) in (int, float, list, deque)
