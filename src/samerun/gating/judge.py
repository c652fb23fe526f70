"""One run against one baseline: which rule applies to which series."""

import numpy as np

from samerun.core import words
from samerun.core.series import Run, Series, list_names, match_name
from samerun.gating import coverage, fixed, learnt, nonfinite
from samerun.gating.align import Band, Paired, band_of, pair
from samerun.gating.baseline import Baseline, Gated, measurable
from samerun.gating.gate_results import MOST_NAMES, TIME, GateResults
from samerun.gating.rules import Rules
from samerun.gating.windows import windowed

_FEWEST_POINTS = 5


def judge(results: GateResults, baseline: Baseline, run: Run) -> None:
    """Apply every rule of the baseline to the run, and say what was and was not gated."""
    ends = []
    with np.errstate(all="ignore"):
        for name, gated in baseline.gated.items():
            series = run.find(name, gated.unit)
            if series is None:
                results.measure(name, "is logged", 0, 1, ("no", "yes"), False)
                results.fail("missing", name, f"The run has no series {name!r}; it has {list_names(run.series)}.")
            else:
                ends.append(series.end)
                _series(results, name, gated, baseline.series(name), series, baseline.rules)
                coverage.check_unread(results, name, baseline.series(name), run)
        if baseline.time:
            _time(results, baseline, run, max(ends, default=None))
    _other_series(results, baseline, run)
    nonfinite.check_dropped(results, baseline, run)
    counts = run.field_counts()
    results.fields = counts._asdict()
    if run.format != "memory":
        results.covered.append(str(counts))
    results.not_covered += run.notes


def _other_series(results: GateResults, baseline: Baseline, run: Run) -> None:
    gated_names = {match_name(name, run.series) for name in baseline.gated}
    others = [name for name in run.series if name not in gated_names]
    if others:
        results.not_covered.append(f"other series, but for NaN ({words.some(others, MOST_NAMES)})")
    doubtful = nonfinite.check_others(results, baseline, run, others)
    nonfinite.check_blanks(results, baseline, run)
    doubtful += [entry.series for entry in run.dropped if entry.why == "blank" and entry.series in others]
    if doubtful and results.low_losses:
        results.block(
            f"{results.low_losses[0]} is far too low and {doubtful[0]} has no number, as with NaN weights.",
            "If it is a good run, record it too: samerun baseline --add",
        )


def _series(results: GateResults, name: str, gated: Gated, good: list[Series], logged: Series, rules: Rules) -> None:
    logged = measurable(logged, gated.kind)
    run = windowed(logged, gated.window)
    nonfinite.check_gated(results, name, logged)
    coverage.check_length(results, name, good, run)
    coverage.check_holes(results, name, good, run)
    band = band_of(good)
    paired = pair(band, run) if band else None
    if band is None or paired is None:
        if not results.errors(name):
            message = f"{name} is logged from step {run.steps[0]:,} to {run.end:,}, where the baseline has no value."
            results.fail("missing", name, message)
        return

    finite = run.where(np.isfinite(run.values))
    usable = pair(band, finite) if len(finite.steps) else None
    tolerance = None
    compared_to = paired.run.end
    if usable and gated.kind == "loss":
        if rules.max_final_loss is not None and np.isfinite(logged.values[-1]):
            fixed.final_loss(results, name, logged, rules.max_final_loss)
        if rules.exact:
            fixed.exact(results, name, band, usable)
        elif rules.has_tolerance:
            tolerance = fixed.tolerance(results, name, usable, rules)
            _check_every_step_compared(results, name, gated, band, paired)
        elif len(good) > 1:
            points = logged.where(np.isfinite(logged.values))
            learnt.loss(results, name, usable, points, gated.window, rules)
            _warn_of_few_points(results, name, band, paired)
            if not results.errors(name) and run.end > band.steps[-1]:
                compared_to = learnt.loss_beyond(results, name, good, points, gated.window, compared_to, rules)
        elif rules.max_final_loss is None:
            _against_one_run(results, name, band, usable)
        else:
            results.not_covered.append(f"{name} before its final value (no --rtol)")
    elif usable and rules.speed_ratio:
        fixed.speed_ratio(results, name, gated.kind, band, finite, rules.speed_ratio)
    elif usable:
        first_step = int(max(band.steps[0], run.steps[0]))
        learnt.speed(results, name, gated.kind, usable, first_step, rules)

    all_finite = len(finite.steps) == len(run.steps)
    results.add_curve(name, paired, tolerance if all_finite else None)
    unit = "step" if gated.window == 1 else f"{gated.window}-step mean"
    results.covered.append(f"{name} at {words.count(len(paired.run.steps), unit)}")
    if run.end > max(compared_to, band.steps[-1]):
        results.not_covered.append(f"{name} after step {compared_to:,}, but for NaN")


def _warn_of_few_points(results: GateResults, name: str, band: Band, paired: Paired) -> None:
    count, whole = len(paired.run.steps), len(band.steps)
    if count < min(_FEWEST_POINTS, whole / 4) and not results.errors(name):
        message = f"{name} was compared at only {count} of the baseline's {whole:,} steps. Log it more often."
        results.warn("missing", name, message)


def _check_every_step_compared(results: GateResults, name: str, gated: Gated, band: Band, paired: Paired) -> None:
    if gated.window > 1:
        results.block(
            f"The baseline keeps {name} as means of {gated.window} steps, so no single step can be checked.",
            "Record the baseline with --rtol or --atol: it then keeps every step.",
        )
        return
    expected = band.steps[band.steps <= paired.band.steps[-1]]
    lacking = len(np.setdiff1d(expected, paired.run.steps))
    if lacking:
        message = f"{name} lacks {lacking:,} of the baseline's steps, and was compared at the steps that it has."
        results.warn("missing", name, message)


def _against_one_run(results: GateResults, name: str, band: Band, paired: Paired) -> None:
    """Pass a loss that equals the baseline's only run. Any other is inconclusive, since the noise is unknown."""
    if np.array_equal(band.steps, paired.run.steps) and np.array_equal(band.center, paired.run.values):
        fixed.exact(results, name, band, paired)
    else:
        results.block(
            f"{name} differs from the baseline, which holds one run, and so cannot tell noise from a regression.",
            "Give --rtol, --atol, --max-final-loss or --exact, or record more runs with: samerun baseline --add",
        )


def _time(results: GateResults, baseline: Baseline, run: Run, end: int | None) -> None:
    if not all(good.seconds for good in baseline.runs):
        results.block(f"The baseline has no {TIME} to compare with.", "Record it with: samerun baseline --e2e-time")
    elif not run.seconds:
        results.measure(TIME, "is logged", 0, 1, ("no", "yes"), False)
        fix = "Give it with --e2e-time, or keep the output of the shell's `time` in the run's log."
        results.fail("missing", TIME, f"The run has no {TIME}.", fix=fix)
    elif end is not None:
        learnt.end_to_end(results, baseline, run, end)
