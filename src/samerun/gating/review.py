"""What a baseline can see, and which of its runs do not belong."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from samerun.core import words
from samerun.core.series import Floats
from samerun.gating import learnt, timing
from samerun.gating import names as naming
from samerun.gating.align import Band, band_of
from samerun.gating.baseline import Baseline, Kind
from samerun.gating.coverage import SHORTEST_SHARE
from samerun.gating.gate_results import TIME, GateResults, percent
from samerun.gating.loss import LossGate
from samerun.gating.rules import Rules, option

_FEWEST_TO_COMPARE = 3
_DOUBLING = 1.0
# A busy machine adds this much to the shortest job, so noise of this size gets no warning.
_HARMLESS_SECONDS = 10


class Sensitivity(NamedTuple):
    """The smallest regression that a gate can see: as a fraction, if it is known, and in words."""

    smallest: float | None
    text: str


def review(results: GateResults, baseline: Baseline) -> list[dict[str, Any]]:
    """Warn of the baseline's flaws, and return a row of the sensitivity table for each thing that is gated."""
    rows = []
    rules = baseline.rules

    def add_row(name: str, kind: str, points: int, sensitivity: Sensitivity, allowed: float) -> None:
        rows.append(
            {
                "configuration": results.configuration,
                "series": name,
                "kind": kind,
                "runs": len(baseline.runs),
                "points": points,
                **sensitivity._asdict(),
            }
        )
        results.covered.append(name)
        if len(baseline.runs) > 1 and (sensitivity.smallest or 0) > max(_DOUBLING, 2 * allowed):
            message = f"The runs differ so much in {name} that twice as much may pass."
            results.warn("baseline", name, f"{message} Add runs, or leave out an odd one.")

    with np.errstate(all="ignore"):
        for name, gated in baseline.gated.items():
            band = band_of(baseline.series(name))
            assert band
            if gated.kind == "loss":
                add_row(name, gated.kind, len(band.steps), _loss(band, rules), rules.rtol or 0)
            else:
                add_row(name, gated.kind, len(band.steps), _speed(band, gated.kind, rules), rules.least_slowdown)
            _warn_of_setup(results, baseline, name, gated.kind)
            _warn_of_odd_runs(results, baseline, name, gated.kind, band)
        if baseline.time:
            seconds, _ = learnt.good_seconds(baseline)
            log_seconds = np.log(seconds)
            allowed = max(rules.least_slowdown, _HARMLESS_SECONDS / math.exp(log_seconds.mean()))
            add_row(TIME, "time", 1, _time(log_seconds, rules), allowed)
            _warn_of_odd_times(results, baseline, log_seconds)
    for flag in rules.unused(gated.kind for gated in baseline.gated.values()):
        results.warn("baseline", flag, f"{flag} is stored, but no series that it applies to is gated.")
    sources = Counter(run.location for run in baseline.runs if run.format != "memory")
    for source, count in sources.items():
        if count > 1:
            message = f"{source} is recorded more than once. If it is one run, noise will seem too low."
            results.warn("baseline", source, message)
    return rows


def _loss(band: Band, rules: Rules) -> Sensitivity:
    if rules.exact:
        return Sensitivity(0.0, "any change (--exact)")
    if rules.has_tolerance:
        parts = [percent(rules.rtol, "")] if rules.rtol else []
        parts += [f"{rules.atol:g}"] if rules.atol else []
        return Sensitivity(rules.rtol, f"a change of {' + '.join(parts) or 0} at any step")
    if len(band.values) > 1:
        smallest = LossGate(band, rules.false_alarms).smallest_rise()
        return Sensitivity(smallest, f"{percent(smallest)} from mid-run on")
    if rules.max_final_loss is not None:
        return Sensitivity(None, f"a final value above {rules.max_final_loss:g}")
    return Sensitivity(None, "unknown: one run shows no noise")


def _speed(band: Band, kind: Kind, rules: Rules) -> Sensitivity:
    if rules.speed_ratio:
        smallest = 1 / rules.speed_ratio - 1
    else:
        smallest = timing.SpeedGate(band, kind, rules.false_alarms, rules.least_slowdown).smallest_slowdown()
    return Sensitivity(smallest, f"{percent(smallest)} in step time")


def _time(seconds: Floats, rules: Rules) -> Sensitivity:
    usual = math.exp(seconds.mean())
    if rules.time_ratio:
        smallest = 1 / rules.time_ratio - 1
    else:
        learnt_limit = timing.limit_for(seconds, rules.false_alarms).smallest(rules.least_slowdown)
        smallest = max(learnt_limit, learnt.LEAST_SECONDS / usual)
    return Sensitivity(smallest, f"{percent(smallest)} of {usual:,.1f} s")


def _warn_of_setup(results: GateResults, baseline: Baseline, name: str, kind: Kind) -> None:
    rules, by_name = baseline.rules, naming.kind_by_name(name)
    if kind == "loss" and len(baseline.runs) == 1 and not rules.pointwise and rules.max_final_loss is None:
        message = f"One run shows no noise in {name}. Record more with --add, or give --rtol or --exact."
        results.warn("baseline", name, message)
    if by_name not in (None, kind):
        message = f"{name} is recorded as {option(kind)}, but is named like a {option(by_name)}."
        results.warn("baseline", name, f"{message} If so, a regression will pass.")
    good = baseline.series(name)
    usual = float(np.median([series.end for series in good]))
    for run, series in zip(baseline.runs, good, strict=True):
        if series.end < SHORTEST_SHARE * usual:
            message = f"{run.location} stops at step {series.end:,}, and most runs near {usual:,.0f}."
            results.warn("missing", name, f"{message} With it in the baseline, a run as short will pass.", series.end)


def _warn_of_odd_runs(results: GateResults, baseline: Baseline, name: str, kind: Kind, band: Band) -> None:
    """Gate each run against the others, in both directions."""
    count, rules = len(band.values), baseline.rules
    if count < _FEWEST_TO_COMPARE:
        return
    for i in range(count):
        others = Band(band.steps, np.delete(band.values, i, axis=0))
        alpha = rules.false_alarms / count
        if kind == "loss":
            found = LossGate(others, alpha).examine(band.values[i])
            difference = found.nearest if found.departs is not None else found.low
            change = difference.measured if difference else None
        else:
            timed = timing.SpeedGate(others, kind, alpha, rules.least_slowdown).examine(band.values[i])
            change = next((s.measured for s in timed.slowdowns if _stands_out(s.measured, s.limit)), None)
        if change is not None:
            _disagrees(results, baseline, i, name, "loss" if kind == "loss" else "speed", change)


def _warn_of_odd_times(results: GateResults, baseline: Baseline, seconds: Floats) -> None:
    count, rules = len(seconds), baseline.rules
    if count < _FEWEST_TO_COMPARE:
        return
    for i in range(count):
        limit = timing.limit_for(np.delete(seconds, i), rules.false_alarms / count)
        change = limit.slowdown(float(seconds[i]))
        allowed = max(limit.allowed(rules.least_slowdown), learnt.LEAST_SECONDS / math.exp(limit.mean))
        if _stands_out(change, allowed):
            _disagrees(results, baseline, i, TIME, "time", change)


def _stands_out(change: float, limit: float) -> bool:
    return not 1 / (1 + limit) <= 1 + change <= 1 + limit


def _disagrees(results: GateResults, baseline: Baseline, index: int, name: str, cause: str, change: float) -> None:
    more, less = ("higher", "lower") if cause == "loss" else ("slower", "faster")
    results.warn(
        cause,
        name,
        f"{baseline.runs[index].location} disagrees with the other {words.count(len(baseline.runs) - 1, 'run')}: "
        f"by {name} it is {percent(abs(change), '')} {less if change < 0 else more}. "
        "It widens the limits; leave it out if it is not a good run.",
    )
