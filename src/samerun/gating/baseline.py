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


@dataclass(kw_only=True)
class GoodRun(Run):
    recorded: str | None = None
    commit: str | None = None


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


def windowed(series: Series, window: int) -> Series:
    """The mean of each window of steps, at its last step."""
    if window == 1:
        return series
    window_numbers = (series.steps - 1) // window
    is_last = np.append(np.diff(window_numbers) > 0, True)
    ends = np.flatnonzero(is_last)
    starts = np.append(0, ends[:-1] + 1)
    return Series(series.steps[ends], np.add.reduceat(series.values, starts) / (ends - starts + 1))


def measurable(series: Series, kind: Kind) -> Series:
    """The series without its first point, if that is a speed and NaN: many loops cannot time their first step."""
    unmeasured = kind != "loss" and len(series.steps) > 1 and not np.isfinite(series.values[0])
    return Series(series.steps[1:], series.values[1:]) if unmeasured else series
