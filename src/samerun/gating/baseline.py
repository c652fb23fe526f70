"""A baseline in memory: good runs, which of their series are gated, and by what rules."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from samerun.core.series import Run, Series
from samerun.gating.rules import Rules
from samerun.logs import Reading

Kind = Literal["loss", "step_time", "throughput"]

# Larger values would overflow when they are squared.
LARGEST_VALUE = 1e100


class Gated(NamedTuple):
    kind: Kind
    window: int = 1
    """The series is kept as means over this many steps."""
    unit: str | None = None
    """The unit of time that it is kept in, if the log printed one."""


class NonFinite(NamedTuple):
    """A series' stretches of NaN or infinity, as numbers of points in a row."""

    longest: int
    at_end: int


@dataclass(kw_only=True)
class GoodRun(Run):
    recorded: str | None = None
    commit: str | None = None
    nonfinite: dict[str, NonFinite] | None = None
    """For each series of the log that is not finite somewhere, gated or not. None if that was not recorded."""
    dropped_nonfinite: int = 0
    """How many non-finite values of the log are in no series."""
    never_blank: list[str] = field(default_factory=list)
    """The ungated series with a value in every row, if the log is of a kind that may hold NaN as a blank."""


@dataclass(kw_only=True)
class Baseline:
    gated: dict[str, Gated]
    runs: list[GoodRun]
    """Each has every gated series, with finite values."""
    time: bool = False
    """Whether end-to-end time is gated."""
    rules: Rules = field(default_factory=Rules)
    reading: Reading = field(default_factory=Reading)

    def series(self, name: str) -> list[Series]:
        return [run.series[name] for run in self.runs]

    def ungated_kinds(self) -> list[str]:
        """Words for a report: which of loss and speed the baseline has no series for."""
        kinds = {gated.kind for gated in self.gated.values()}
        ungated = []
        if "loss" not in kinds:
            ungated.append("loss (record a series with --loss)")
        if kinds <= {"loss"}:
            ungated.append("speed (record a series with --step-time or --throughput)")
        return ungated


def measurable(series: Series, kind: Kind) -> Series:
    """The series without its first point, if that is a speed and NaN: many loops cannot time their first step."""
    unmeasured = kind != "loss" and len(series.steps) > 1 and not np.isfinite(series.values[0])
    return Series(series.steps[1:], series.values[1:]) if unmeasured else series
