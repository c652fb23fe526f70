"""The recordings of the two programs, and the measures in them."""

import functools
import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from samerun.core.report import Finding
from samerun.probe.modules.paths import owner
from samerun.probe.modules.recording import Record, Recording

_WELL_CONDITIONED = 2
"""Code that makes errors this many times larger is within the plain limit."""


@dataclass
class Sides:
    """The `reference` was recorded, and the `follower` was measured against it and fed its values."""

    reference: Recording
    follower: Recording
    answers: str
    """The folder with the pairings that were made through weights."""
    steps: range
    """Those that are judged."""
    passes: range
    """Where the programs only infer: which of the reference's calls are judged."""
    is_swapped: bool = False
    """True if the reference is the user's B, because only B was given as a recording."""

    @property
    def a(self) -> str:
        """The reference's name."""
        return "B" if self.is_swapped else "A"

    @property
    def b(self) -> str:
        return "A" if self.is_swapped else "B"

    @property
    def named(self) -> dict[str, Recording]:
        """Both recordings, by the names that the user knows them by."""
        return {self.a: self.reference, self.b: self.follower}

    def records(self, kind: str) -> list[Record]:
        """Of both programs."""
        return self.reference.records(kind) + self.follower.records(kind)

    @functools.cached_property
    def measures(self) -> list[Record]:
        """In order of execution, rank by rank. Those that a loss scaler's skipped update spoils are left out."""
        skipped = {record["step"] for record in self.records("skipped")}
        measures = []
        for each in self.follower.records("measure"):
            overflowed = each["step"] in skipped and each["what"] in ("backward", "gradients")
            is_behind = each["what"] == "update" and any(step <= each["step"] for step in skipped)
            if (each["step"] in self.steps or each["what"] == "weights") and not overflowed and not is_behind:
                measures.append(each)
        return measures

    @functools.cached_property
    def pairings(self) -> list[Record]:
        pairings = []
        for name in sorted(os.listdir(self.answers)):
            if name.endswith(".json"):
                with open(os.path.join(self.answers, name)) as file:
                    pairings.append(json.load(file))
        return pairings

    @functools.cached_property
    def unpaired_constants(self) -> set[str]:
        """The follower's weights that start out constant, and so could not be paired by their values."""
        return set().union(*(pairing["constant"] for pairing in self.pairings))

    @functools.cached_property
    def modules(self) -> dict[str, Record]:
        """The follower's, by path."""
        return modules_of(self.follower)

    @functools.cached_property
    def parents(self) -> set[str]:
        """The follower's modules that have children."""
        return {owner(path) for path in self.modules if path}

    @functools.cached_property
    def partners(self) -> dict[str, str]:
        """For each of the follower's modules that was called and paired, the reference's."""
        visits = self.follower.records("visit")
        return {visit["module"]: visit["partner"][0] for visit in reversed(visits) if visit["partner"]}

    def source_of(self, weight: str) -> str:
        """The reference's name for a weight of the follower's."""
        for pairing in self.pairings:
            if weight in pairing["sources"]:
                return str(pairing["sources"][weight][0])
        return weight

    def module_of(self, finding: Finding) -> str | None:
        """The path in the follower of the module that a finding names."""
        return finding.details.get("module_a" if self.is_swapped else "module")

    def failing(self, what: str, step: int) -> list[Record]:
        return [each for each in self._by_kind[what, step] if is_failing(each)]

    def measured(self, what: str, step: int) -> list[Record]:
        return self._by_kind[what, step]

    def widen(self, noisy: Recording, noise: float) -> None:
        """Raise each limit by how much the code enlarges errors, as a run with noise in all that was fed showed."""
        gaps = {_identity(each): each["gap"] for each in noisy.records("measure") if "gap" in each}
        for each in self.measures:
            if not may_be_rounding(each) or not math.isfinite(gaps.get(_identity(each), math.inf)):
                continue
            response = math.sqrt(max(gaps[_identity(each)] ** 2 - each["gap"] ** 2, 0))
            if response < each["gap"]:  # The noise is lost in a difference so large.
                continue
            growth = response / (each["norm"] or each["gap"] or 1) / noise
            each["limit"] *= max(growth / _WELL_CONDITIONED, 1)

    def finding(self, cause: str, message: str, step: int, module: str | None = None, **fields: Any) -> Finding:
        """`module` is a path in the follower."""
        details = fields.pop("details", {})
        if module is not None:
            paths = (self.partners.get(module), module) if self.is_swapped else (module, self.partners.get(module))
            details = {"module": module if paths[0] is None else paths[0], "module_a": paths[1]} | details
        if len(self.follower.ranks) == 1:
            fields.pop("rank", None)
        return Finding(cause=cause, message=message, step=step, details=details, **fields)

    @functools.cached_property
    def _by_kind(self) -> dict[tuple[str, int], list[Record]]:
        by_kind = defaultdict(list)
        for each in self.measures:
            by_kind[each["what"], each["step"]].append(each)
        return by_kind


def is_failing(measure: Record) -> bool:
    return not measure.get("worst", measure["distance"]) <= measure["limit"]


def may_be_rounding(measure: Record) -> bool:
    """True if code that enlarges errors could explain it."""
    is_computed = measure["what"] in ("forward", "backward", "gradients")
    return is_computed and bool(measure["limit"]) and math.isfinite(measure["distance"]) and not measure.get("random")


def modules_of(side: Recording) -> dict[str, Record]:
    """Of all its models, by path."""
    modules = {}
    for model in side.ranks[0].records["model"]:
        modules.update(model["modules"])
    return modules


def _identity(measure: Record) -> str:
    fields = ("what", "rank", "step", "name", "number", "at", "side", "role", "count")
    return repr([measure.get(field) for field in fields])
