"""What a baseline can see, and which of its runs do not belong."""

import math
from collections import Counter
from typing import Any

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

_FEWEST_TO_OUTVOTE = 3
_DOUBLING = 1.0
# Seconds. A job of moments is not warned about for what a busy machine adds to it.
_MOMENT = 10


def review(results: GateResults, baseline: Baseline) -> list[dict[str, Any]]:
    """Writes warnings to the results, and returns a row for each thing that is gated."""
    rows, rules = [], baseline.rules

    def row(name: str, kind: str, points: int, seen: tuple[float | None, str], least: float = 0) -> None:
        entry = {"configuration": results.configuration, "series": name, "kind": kind, "runs": len(baseline.runs)}
        rows.append({**entry, "points": points, "smallest": seen[0], "text": seen[1]})
        results.covered.append(name)
        if len(baseline.runs) > 1 and (seen[0] or 0) > max(_DOUBLING, 2 * least):
            message = (
                f"The runs differ so much in {name} that twice as much may pass. Add runs, or leave out an odd one."
            )
            results.warn("baseline", name, message)

    with np.errstate(all="ignore"):
        for name, (kind, *_) in baseline.gated.items():
            band = band_of(baseline.series(name))
            assert band
            if kind == "loss":
                row(name, kind, len(band.steps), _loss(band, rules), rules.rtol or 0)
            else:
                row(name, kind, len(band.steps), _speed(band, kind, rules), rules.least_slowdown)
            _warn_of_setup(results, baseline, name, kind)
            _warn_of_odd_runs(results, baseline, name, kind, band)
        if baseline.time:
            seconds = np.log(learnt.good_seconds(baseline)[0])
            row(TIME, "time", 1, _time(seconds, rules), max(rules.least_slowdown, _MOMENT / math.exp(seconds.mean())))
            _warn_of_odd_times(results, baseline, seconds)
    for flag in rules.unused(gated.kind for gated in baseline.gated.values()):
        results.warn("baseline", flag, f"{flag} is stored, but no series that it applies to is gated.")
    sources = [run.location for run in baseline.runs if run.format != "memory"]
    for source in [source for source, count in Counter(sources).items() if count > 1]:
        results.warn(
            "baseline", source, f"{source} is recorded more than once. If it is one run, noise will seem too low."
        )
    return rows


def _loss(band: Band, rules: Rules) -> tuple[float | None, str]:
    if rules.exact:
        return 0.0, "any change (--exact)"
    if rules.has_tolerance:
        parts = [percent(rules.rtol, "")] if rules.rtol else []
        parts += [f"{rules.atol:g}"] if rules.atol else []
        return rules.rtol, f"a change of {' + '.join(parts) or 0} at any step"
    if len(band.values) > 1:
        smallest = LossGate(band, rules.false_alarms).smallest_rise()
        return smallest, f"{percent(smallest)} from mid-run on"
    if rules.max_final_loss is not None:
        return None, f"a final value above {rules.max_final_loss:g}"
    return None, "unknown: one run shows no noise"


def _speed(band: Band, kind: Kind, rules: Rules) -> tuple[float | None, str]:
    if rules.speed_ratio:
        smallest = 1 / rules.speed_ratio - 1
    else:
        smallest = timing.SpeedGate(band, kind, rules.false_alarms, rules.least_slowdown).smallest_slowdown()
    return smallest, f"{percent(smallest)} in step time"


def _time(seconds: Floats, rules: Rules) -> tuple[float | None, str]:
    usual = math.exp(seconds.mean())
    if rules.time_ratio:
        smallest = 1 / rules.time_ratio - 1
    else:
        learnt_limit = timing.limit_for(seconds, rules.false_alarms).smallest(rules.least_slowdown)
        smallest = max(learnt_limit, learnt.LEAST_SECONDS / usual)
    return smallest, f"{percent(smallest)} of {usual:,.1f} s"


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
    for i in range(count if count >= _FEWEST_TO_OUTVOTE else 0):
        others, alpha = Band(band.steps, np.delete(band.values, i, axis=0)), rules.false_alarms / count
        if kind == "loss":
            found = LossGate(others, alpha).examine(band.values[i])
            rise = found.nearest if found.departs is not None else found.low
            change = rise.measured if rise else None
        else:
            timed = timing.SpeedGate(others, kind, alpha, rules.least_slowdown).examine(band.values[i])
            change = next((s.measured for s in timed.slowdowns if _stands_out(s.measured, s.limit)), None)
        if change is not None:
            _disagrees(results, baseline, i, name, "loss" if kind == "loss" else "speed", change)


def _warn_of_odd_times(results: GateResults, baseline: Baseline, seconds: Floats) -> None:
    count, rules = len(seconds), baseline.rules
    for i in range(count if count >= _FEWEST_TO_OUTVOTE else 0):
        limit = timing.limit_for(np.delete(seconds, i), rules.false_alarms / count)
        change = limit.slowdown(float(seconds[i]))
        allowed = max(limit.allowed(rules.least_slowdown), learnt.LEAST_SECONDS / math.exp(limit.mean))
        if _stands_out(change, allowed):
            _disagrees(results, baseline, i, TIME, "time", change)


def _stands_out(change: float, limit: float) -> bool:
    return not 1 / (1 + limit) <= 1 + change <= 1 + limit


def _disagrees(results: GateResults, baseline: Baseline, index: int, name: str, cause: str, change: float) -> None:
    direction = ("higher", "lower") if cause == "loss" else ("slower", "faster")
    results.warn(
        cause,
        name,
        f"{baseline.runs[index].location} disagrees with the other {words.count(len(baseline.runs) - 1, 'run')}: "
        f"by {name} it is {percent(abs(change), '')} {direction[change < 0]}. "
        "It widens the limits; leave it out if it is not a good run.",
    )
