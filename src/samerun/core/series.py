"""What a training log holds: named series of values by step."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun.core import words
from samerun.core.errors import UsageError

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]
Why = Literal["superseded", "not_understood", "blank"]

# Up to here a float holds every whole number.
LARGEST_STEP = 2**53
# A duration, or a time since 1970, past this is junk.
MOST_SECONDS = 1e12
SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0}
# Ends the name of a number that a log prints in brackets after another, which is mostly its running average.
IN_BRACKETS = " (in brackets)"
# Starts the end of a name that is told from its namesake by another field of its rows: `loss (with accuracy)`.
BESIDE = " (with "


class Series(NamedTuple):
    """At least one point. Steps rise strictly; values may be NaN or infinite."""

    steps: Steps
    values: Floats

    @property
    def end(self) -> int:
        return int(self.steps[-1])

    def where(self, kept: NDArray[Any]) -> "Series":
        return Series(self.steps[kept], self.values[kept])

    def points(self) -> list[list[float]]:
        return [[step, value] for step, value in zip(self.steps.tolist(), self.values.tolist(), strict=True)]


class Dropped(NamedTuple):
    """Numeric fields of a log that are in none of its series."""

    why: Why
    """A later value took their step; or the reader could not name or place them; or they were empty or null, in a
    series that most rows have. Some writers save NaN that way."""
    series: str | None
    fields: int
    nonfinite: int = 0
    """How many of them are NaN or infinite."""
    step: int | None = None
    """Of the first that is not finite, or else of the first, where that is known."""


class FieldCounts(NamedTuple):
    """What became of a log's numeric fields, apart from its counters and timestamps."""

    kept: int
    superseded: int
    not_understood: int
    blank: int

    def __str__(self) -> str:
        text = f"{self.kept:,} kept, {self.superseded:,} superseded, {self.not_understood:,} not understood"
        return f"numeric fields: {text}" + (f", {self.blank:,} blank" if self.blank else "")


@dataclass(kw_only=True)
class Run:
    location: str
    format: str
    series: dict[str, Series]
    seconds: float | None = None
    """End-to-end time."""
    timer: str | None = None
    """Where `seconds` came from: "real" (the shell's `time`), "log" (the log's own times) or "given"."""
    clock: Series | None = None
    """Seconds since the start, by step."""
    units: dict[str, str] = field(default_factory=dict)
    """For each series that was printed with a unit of time, that unit: a key of SECONDS_IN."""
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed in reading."""
    dropped: list[Dropped] = field(default_factory=list)

    def field_counts(self) -> FieldCounts:
        counts = Counter[str]()
        for entry in self.dropped:
            counts[entry.why] += entry.fields
        kept = sum(len(series.steps) for series in self.series.values())
        return FieldCounts(kept, counts["superseded"], counts["not_understood"], counts["blank"])

    def find(self, name: str, unit: str | None = None) -> Series | None:
        """The series of this name, converted to `unit` if the log gives one: a run may print 900ms, another 1.2s."""
        found = match_name(name, self.series)
        if found is None:
            return None
        series, own = self.series[found], self.units.get(found)
        if unit is None or own is None:
            return series
        return Series(series.steps, series.values * (SECONDS_IN[own] / SECONDS_IN[unit]))


def match_name(name: str, names: Iterable[str]) -> str | None:
    """`name` itself, or else the only name that differs from it just in letter case or in its separators."""
    names = list(names)
    if name in names:
        return name
    alike = [other for other in names if plain_name(other) == plain_name(name)]
    return alike[0] if len(alike) == 1 else None


def require_name(name: str, names: Collection[str], file: str) -> str:
    found = match_name(name, names)
    if found is None:
        raise UsageError(f"nothing is named {name!r}; it has {list_names(names)}", file=file)
    return found


def plain_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def list_names(names: Iterable[str]) -> str:
    return words.some([repr(name) for name in sorted(names, key=words.natural)], 40) or "none"
