"""Limits for step time and end-to-end time: Student's t on log times, with a prior on their variance."""

import math
from typing import NamedTuple

import numpy as np

from samerun.core.series import Floats, Run
from samerun.gating.align import WARM_UP, Band, progress
from samerun.gating.baseline import Kind
from samerun.gating.loss import onset

# One run shows no noise, so it gets the rule that people use: 0.95 of its speed.
ONE_RUN_SLOWDOWN = 1 / 0.95 - 1

_TYPICAL_PRIOR, _TOTAL_PRIOR = 0.003, 0.006
_TYPICAL_SHARE = 0.7
_PRIOR_RUNS = 6
# Good runs that differ by more than this ran on unlike or shared machines, of which the prior knows nothing.
_PRIOR_FADES_AT = 0.025
_FEWEST_TO_FORGIVE_A_STALL = 8


class Limit(NamedTuple):
    """The good runs' mean, the rise over it that is allowed, and a new run's deviation, all in log time."""

    mean: float
    rise: float
    deviation: float

    def slowdown(self, value: float) -> float:
        return math.expm1(min(value - self.mean, 700))

    def allowed(self, least: float) -> float:
        return max(math.expm1(min(self.rise, 700)), least)

    def smallest(self, least: float) -> float:
        """The slowdown that is found nine times in ten."""
        return (1 + self.allowed(least)) * math.exp(min(1.3 * self.deviation, 9)) - 1


def limit_for(good: Floats, alpha: float, prior: float = _TOTAL_PRIOR) -> Limit:
    from scipy.special import stdtrit

    runs = len(good)
    if runs == 1:
        return Limit(float(good[0]), math.log1p(ONE_RUN_SLOWDOWN), 0.0)
    spread = float(good.std(ddof=1))
    weight = _PRIOR_RUNS / (1 + (spread / _PRIOR_FADES_AT) ** 4)
    freedom = runs - 1 + weight
    deviation = math.sqrt(((runs - 1) * spread**2 + weight * prior**2) / freedom * (1 + 1 / runs))
    return Limit(float(good.mean()), -float(stdtrit(freedom, alpha)) * deviation, deviation)


def step_times(values: Floats, kind: Kind) -> Floats:
    """The values as times, clipped so that each is above zero and finite."""
    positive: Floats = np.clip(values, 1e-100, 1e100)
    return 1 / positive if kind == "throughput" else positive


class Slowdown(NamedTuple):
    measure: str
    measured: float
    limit: float

    @property
    def failed(self) -> bool:
        return not self.measured <= self.limit


class SpeedResult(NamedTuple):
    slowdowns: list[Slowdown]
    departs: int | None
    stall: int | None
    """The point of a single slow step, without which the run passes."""


class SpeedGate:
    """Judges the typical step, which stalls do not move, and the total, which they do."""

    def __init__(self, band: Band, kind: Kind, alpha: float, least: float, first_step: int | None = None) -> None:
        """Leaves out the warm-up, and steps up to `first_step`: a log's first speed includes compilation."""
        usable = (band.values > 0).all(axis=0)
        after_first = band.steps > (band.steps[0] if first_step is None else first_step)
        steady = usable & after_first & (progress(band.steps) > WARM_UP)
        self.points = np.flatnonzero(steady if steady.any() else usable)
        self.kind, self.least = kind, least
        if len(self.points):
            good = step_times(band.values[:, self.points], kind)
            self.median = np.median(good, axis=0)
            self.typical = limit_for(self._typical(good), alpha * _TYPICAL_SHARE, _TYPICAL_PRIOR)
            self.total = limit_for(np.log(good.sum(axis=1)), alpha * (1 - _TYPICAL_SHARE))

    def smallest_slowdown(self) -> float:
        return min(self.typical.smallest(self.least), self.total.smallest(self.least))

    def examine(self, values: Floats) -> SpeedResult:
        times = step_times(values[self.points], self.kind)
        measured = self.typical.slowdown(float(self._typical(times)))
        typical = Slowdown("typical step", measured, self.typical.allowed(self.least))
        total = self._total(times)
        stall = None
        if total.failed and not typical.failed and len(times) >= _FEWEST_TO_FORGIVE_A_STALL:
            worst = int((times - self.median).argmax())
            without_stall = self._total(np.where(np.arange(len(times)) == worst, self.median, times))
            # A stall is forgiven only if it is most of the excess, and is over before the end.
            if not without_stall.failed and without_stall.measured < total.measured / 2 and worst < len(times) - 1:
                total, stall = without_stall, int(self.points[worst])
        if not (typical.failed or total.failed):
            return SpeedResult([typical, total], None, stall)
        return SpeedResult([typical, total], int(self.points[onset(np.log(times / self.median))]), None)

    def _total(self, times: Floats) -> Slowdown:
        return Slowdown("all steps", self.total.slowdown(math.log(times.sum())), self.total.allowed(self.least))

    def _typical(self, times: Floats) -> Floats:
        """The interquartile mean of the log ratios."""
        ordered = np.sort(np.log(times / self.median), axis=-1)
        quarter = len(self.median) // 4
        means: Floats = ordered[..., quarter : len(self.median) - quarter].mean(axis=-1)
        return means


def seconds_at(run: Run, end: int, step: int) -> float:
    """The end-to-end time of a run that stopped at `end`, had it stopped at `step`."""
    assert run.seconds
    if step >= end or step <= 0:
        return run.seconds
    if run.clock and run.clock.steps[0] <= step and run.clock.end > step:
        saved = float(np.interp(end, *run.clock) - np.interp(step, *run.clock))
        if 0 < saved < run.seconds:
            return run.seconds - saved
    return run.seconds * step / end
