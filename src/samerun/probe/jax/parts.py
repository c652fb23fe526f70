"""Taking each kind of a JAX job's state for an experiment, and putting it back in another process."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import generators, values
from ..snapshots import Part
from . import trees
from .arguments import Arguments
from .roles import Role, Roles
from .variables import JaxSurvey


class Slot(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


class CallParts:
    """The state with which one call begins. Putting an argument back is replacing it."""

    def __init__(self, arguments: Arguments, roles: Roles, survey: JaxSurvey | None = None) -> None:
        self._arguments, self._roles, self._survey = arguments, roles, survey

    def of(self, role: Role) -> Part:
        return _part(self._given(role))

    def state(self) -> dict[str, Part]:
        return {
            "weights": self.of(Role.WEIGHT),
            "buffers": self.of(Role.BUFFER),
            "optimizer": self.of(Role.STATE),
            "streams": self.streams(),
            "variables": _part(self._variables() | self._given(Role.COPY) | self._given(Role.OTHER)),
        }

    def streams(self) -> Part:
        assert self._survey
        keys = {path: self._leaf(path) for path, leaf in self._survey.leaves.items() if leaf.is_key}
        slots = {f"var {name}": slot for name, slot in (keys | self._given(Role.KEY)).items()}
        for stream, generator in (generators.global_generators() | self._survey.generators).items():
            read, write = (functools.partial(use, generator) for use in (generators.read, generators.write))
            slots[stream] = Slot(read, write)
        return _part(slots)

    def _given(self, role: Role) -> dict[str, Slot]:
        return {name: self._argument(place) for name, place in self._roles.places(role).items()}

    def _argument(self, place: int) -> Slot:
        leaves = self._arguments.leaves
        # What this call does not hand on, the next one takes from the job's variables again.
        lasts = self._roles.roles[place] not in (Role.INPUT, Role.SETTING) and place not in self._roles.carried

        def write(stored: Any) -> None:
            old, new = leaves[place], trees.like(leaves[place], stored)
            self._arguments.replace(place, new)
            if lasts and self._survey and hasattr(old, "dtype") and not any(leaf is old for leaf in leaves):
                for path in [path for path, leaf in self._survey.leaves.items() if leaf.value is old]:
                    self._survey.replace(path, new)

        return Slot(lambda: trees.portable(leaves[place]), write)

    def _leaf(self, path: str) -> Slot:
        survey = self._survey
        assert survey
        return Slot(
            lambda: trees.portable(survey.leaves[path].value),
            lambda stored: survey.replace(path, trees.like(survey.leaves[path].value, stored)),
        )

    def _variables(self) -> dict[str, Slot]:
        assert self._survey
        slots = {path: self._leaf(path) for path in self._survey.leaves}
        for path, place in self._survey.values.items():
            if values.is_data(place.value, lambda thing: None):
                slots[path] = Slot(functools.partial(getattr, place, "value"), functools.partial(values.put, place))
        return slots


def _part(slots: Mapping[str, Slot]) -> Part:
    def put(stored: dict[str, Any]) -> None:
        for name, value in stored.items():
            if name in slots:
                slots[name].write(value)

    return Part(lambda: {name: slot.read() for name, slot in slots.items()}, put)
