"""Settings that differ between the two programs: modules' plain attributes, and versions."""

from typing import Any, NamedTuple

from samerun.core import words
from samerun.locate.sides import Sides, modules_of
from samerun.probe.modules.recording import Record, Recording


class AttributeDifference(NamedTuple):
    module: str
    name: str
    a: Any
    b: Any

    @property
    def key(self) -> str:
        return f"{self.module}.{self.name}".lstrip(".")

    def __str__(self) -> str:
        return f"{self.key} is {words.brief(self.b)}, not {words.brief(self.a)}"


def differing_attributes(sides: Sides) -> list[AttributeDifference]:
    """Of the modules that were paired, in the follower's order. Only attributes that both have count."""
    in_a, in_b = modules_of(sides.reference), sides.modules
    parts = {visit["module"] for visit in sides.follower.records("visit") if visit["is_part"]}
    # They are read at a model's first call, which may be an evaluation before the training.
    evaluates_first = any(_evaluates_first(side) for side in (sides.reference, sides.follower))
    found = []
    for module, record in in_b.items():
        if module not in sides.partners or module in parts:
            continue
        theirs = in_a.get(sides.partners[module], {}).get("attributes", {})
        for name, value in record["attributes"].items():
            if name == "training" and evaluates_first:
                continue
            if name in theirs and theirs[name] != value and repr(theirs[name]) != repr(value):
                found.append(AttributeDifference(module, name, theirs[name], value))
    return found


def _evaluates_first(side: Recording) -> bool:
    return side.trains and any(not each.trains for each in side.ranks[0].passes[:1])


def differing_settings(sides: Sides) -> list[Record]:
    """Each with `key`, and the user's `a` and `b`."""
    a, b = _settings(sides.named["A"]), _settings(sides.named["B"])
    return [{"key": key, "a": a.get(key), "b": b.get(key)} for key in a | b if a.get(key) != b.get(key)]


def _settings(side: Recording) -> Record:
    process = side.ranks[0].process
    return {"world size": process["world"], **process["environment"]}
