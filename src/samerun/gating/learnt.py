"""The learnt limits, applied and put into words."""

import math

import numpy as np

from samerun.core import words
from samerun.core.series import Run, Series
from samerun.gating import timing
from samerun.gating.align import Paired, band_of, pair
from samerun.gating.baseline import Baseline, Kind
from samerun.gating.coverage import lengths_differ
from samerun.gating.factor import constant_factor
from samerun.gating.gate_results import TIME, GateResults, percent
from samerun.gating.loss import Burst, Fall, LossGate, Rise
from samerun.gating.rules import LEAST_ALPHA, Rules
from samerun.gating.windows import allow_for_sparse_logging, windowed

# Starting a process varies by about this much, however short the job.
LEAST_SECONDS = 1.0

_SUSPICIOUSLY_FAST = -0.8


def loss(results: GateResults, name: str, paired: Paired, logged: Series, window: int, rules: Rules) -> None:
    """`logged` is the run's finite points, before they were windowed and paired."""
    paired, extra_variance = allow_for_sparse_logging(paired, logged, window)
    gate = LossGate(paired.band, rules.false_alarms, paired.alignment_error, extra_variance)
    found = gate.examine(paired.moved)
    burst = gate.burst(logged)
    if found.departs is not None:
        _report_rise(results, name, paired, found.nearest, found.departs)
    elif burst:
        _report_burst(results, name, burst)
    elif found.low:
        _report_fall(results, name, paired, found.low, found.nearest.limit, rules)
    else:
        _measure_rise(results, name, paired, found.nearest, True)
    if found.spikes and found.departs is None and not burst:
        _warn_of_spikes(results, name, paired, found.spikes)


def _measure_rise(results: GateResults, name: str, paired: Paired, rise: Rise, ok: bool) -> None:
    text = percent(rise.measured), f"<= {percent(rise.limit)}"
    results.measure(name, f"rise over {_span(rise, paired)}", rise.measured, rise.limit, text, ok)


def _report_rise(results: GateResults, name: str, paired: Paired, rise: Rise, departs: int) -> None:
    _measure_rise(results, name, paired, rise, False)
    step = int(paired.run.steps[departs])
    level, net = percent(rise.level, ""), percent(rise.measured, "")
    height = f"{level} too high" + ("" if net == level else f" ({net} net of the run's own offset)")
    message = (
        f"{name} departs from the baseline at step {step:,}: over {_span(rise, paired)} it is {height}, "
        f"where run-to-run noise allows {percent(rise.limit, '')}."
    )
    results.fail("loss", name, message + constant_factor(paired, departs), step)


def _report_burst(results: GateResults, name: str, burst: Burst) -> None:
    span = f"steps {burst.first_step:,} to {burst.last_step:,}"
    text = percent(burst.height), f"<= {percent(burst.limit)}"
    results.measure(name, f"burst over {span}", burst.height, burst.limit, text, False)
    message = f"{name} is {percent(burst.height, '')} too high over {span}, which is too long for a spike."
    results.fail("loss", name, message, burst.first_step)


def _report_fall(results: GateResults, name: str, paired: Paired, fall: Fall, rise_limit: float, rules: Rules) -> None:
    span, size = _span(fall, paired), percent(fall.measured)
    step = int(paired.run.steps[fall.departs])
    advice = constant_factor(paired, fall.departs) or " Rule out leaked labels or a changed loss."
    message = (
        f"{name} is suspiciously low from step {step:,}: over {span} it is {percent(-fall.measured, '')} below the "
        f"baseline, where noise explains {percent(-fall.limit, '')}.{advice}"
    )
    results.low_losses.append(name)
    if rules.two_sided:
        text = size, f">= {percent(fall.limit)}"
        results.measure(name, f"fall over {span}", fall.measured, fall.limit, text, False)
        results.fail("loss", name, message, step)
    else:
        results.measure(name, f"rise over {span}", fall.measured, rise_limit, (size, f"<= {percent(rise_limit)}"), True)
        results.warn("loss", name, f"{message} With --two-sided, this fails.", step)


def _warn_of_spikes(results: GateResults, name: str, paired: Paired, spikes: list[int]) -> None:
    first, *later = spikes
    step = int(paired.run.steps[first])
    message = (
        f"{name} spikes to {paired.run.values[first]:.6g} at step {step:,}, "
        f"against the baseline's {paired.band.center[first]:.6g}, and recovers."
    )
    if later:
        message += f" It does so at {words.count(len(later), 'later step')} too."
    results.warn("loss", name, message, step)


def loss_beyond(
    results: GateResults, name: str, good: list[Series], logged: Series, window: int, compared_to: int, rules: Rules
) -> int:
    """Judge the steps past the shortest good run against the two longest. Returns the last step now compared."""
    band = band_of(sorted(good, key=lambda series: series.end)[-2:])
    paired = pair(band, windowed(logged, window)) if band else None
    if paired is None or paired.run.end <= 1.1 * compared_to:
        return compared_to
    tail = GateResults(results.configuration)
    stricter = Rules(alpha=max(rules.false_alarms / 10, LEAST_ALPHA), two_sided=rules.two_sided)
    loss(tail, name, paired, logged, window, stricter)
    errors = tail.errors(name)
    if errors:
        results.measures += tail.measures
        results.findings += errors
    return paired.run.end


def _span(points: Rise | Fall, paired: Paired) -> str:
    first, last = paired.run.steps[[points.first, points.last]]
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def speed(results: GateResults, name: str, kind: Kind, paired: Paired, first_step: int, rules: Rules) -> None:
    steps = paired.run.steps
    gate = timing.SpeedGate(paired.band, kind, rules.false_alarms, rules.least_slowdown, first_step)
    if not len(gate.points):
        results.block(f"The baseline's {name} is never above zero.")
        return
    found = gate.examine(paired.run.values)
    for measure, measured, limit in found.slowdowns:
        text = percent(measured), f"<= {percent(limit)}"
        results.measure(name, f"time of {measure}", measured, limit, text, measured <= limit)
    typical, total = found.slowdowns
    if found.departs is not None:
        worst = typical if typical.failed else total
        step = int(steps[found.departs])
        what = "a typical step takes" if typical.failed else "typical steps keep pace, but all steps together take"
        message = (
            f"By {name}, {what} {percent(worst.measured, '')} longer than the baseline's; "
            f"the limit is {percent(worst.limit, '')}. It starts at step {step:,}."
        )
        results.fail("speed", name, message, step)
    elif found.stall is not None:
        step = int(steps[found.stall])
        results.warn("speed", name, f"By {name}, the run stalls once, at step {step:,}. That step was left out.", step)
    elif typical.measured < _SUSPICIOUSLY_FAST:
        message = f"By {name}, the run is over 5 times as fast as the baseline. Has the unit changed?"
        results.warn("speed", name, message)


def good_seconds(baseline: Baseline, end: int | None = None) -> tuple[list[float], int | None]:
    """The good runs' end-to-end times, and the step up to which they count, which is None for whole runs.

    `end` is the last step of the run under test. Where lengths differ, times count to a step that all runs reach.
    """
    longest = [_longest_series(run, baseline) for run in baseline.runs]
    last_step = max(series.end for series in longest)
    # A fixed rule takes the times as they are.
    goes_on = end is not None and end > 1.01 * last_step and not baseline.rules.time_ratio
    if not (goes_on or lengths_differ(longest)):
        return [run.seconds or 0 for run in baseline.runs], None
    step = min(series.end for series in longest)
    if end is not None:
        step = min(step, end)
    return [timing.seconds_at(run, series.end, step) for run, series in zip(baseline.runs, longest, strict=True)], step


def _longest_series(run: Run, baseline: Baseline) -> Series:
    return max((run.series[name] for name in baseline.gated), key=lambda series: series.end)


def end_to_end(results: GateResults, baseline: Baseline, run: Run, end: int) -> None:
    rules = baseline.rules
    good, step = good_seconds(baseline, end)
    seconds = timing.seconds_at(run, end, end if step is None else step)
    if rules.time_ratio:
        usual = float(np.mean(good))
        most = usual / rules.time_ratio
    else:
        limit = timing.limit_for(np.log(good), rules.false_alarms)
        usual = math.exp(limit.mean)
        most = max(usual * (1 + limit.allowed(rules.least_slowdown)), usual + LEAST_SECONDS)
    where = "" if step is None else f" to step {step:,}"
    results.covered.append(TIME + where)
    text = f"{seconds:,.1f}", f"< {most:,.1f}"
    if not results.measure(TIME, f"seconds{where}", seconds, most, text, seconds < most):
        message = f"The {TIME}{where} is {seconds:,.1f} s, against the baseline's {usual:,.1f} s"
        results.fail("time", TIME, f"{message}; the limit is {most:,.1f} s.")
    # A log's own times leave out start-up and the last save.
    by_log = run.timer == "log"
    timed_alike = any((each.timer == "log") == by_log for each in baseline.runs)
    if run.timer != "given" and not timed_alike:
        one, other = ("run", "baseline") if by_log else ("baseline", "run")
        message = f"The {one}'s {TIME} comes from its log's own times, and the {other}'s does not."
        results.warn("time", TIME, f"{message} Give it with --e2e-time.")
