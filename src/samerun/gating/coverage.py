"""Whether a run has values at the steps that the good runs cover."""

import statistics

import numpy as np

from samerun.core import words
from samerun.core.series import Run, Series, match_name
from samerun.gating.align import band_of, typical_gap
from samerun.gating.gate_results import GateResults

# However much the good runs differ in length, a run must reach this share of the shortest.
SHORTEST_SHARE = 0.7


def lengths_differ(good: list[Series]) -> bool:
    """True if the good runs end at steps further apart than their logging intervals explain."""
    ends = [series.end for series in good]
    widest_interval = max(typical_gap(series.steps) for series in good)
    return max(ends) - min(ends) > widest_interval / 2


def check_length(results: GateResults, name: str, good: list[Series], run: Series) -> None:
    """Fail a run that stops early. If the good runs differ in length too, a little short is only a warning."""
    shortest = min(good, key=lambda series: series.end)
    if run.end >= shortest.end or _ends_between_logs(shortest, run):
        return
    longest = max(series.end for series in good)
    needed = shortest.end
    if lengths_differ(good):
        start = int(shortest.steps[0])
        by_share = start + int(SHORTEST_SHARE * (shortest.end - start))
        by_spread = shortest.end - 2 * (longest - shortest.end)
        needed = max(by_share, by_spread)
    where = f"step {longest:,}" if shortest.end == longest else f"steps {shortest.end:,} to {longest:,}"
    message = f"{name} stops at step {run.end:,}; the baseline ends at {where}."
    long_enough = run.end >= needed
    results.measure(name, "last step", run.end, needed, (f"{run.end:,}", f">= {needed:,}"), long_enough)
    if long_enough:
        results.warn("missing", name, message, run.end)
    else:
        fix = "If it stopped at a target, and is a good run, record it too: samerun baseline --add"
        results.fail("missing", name, message, run.end, fix if run.end >= SHORTEST_SHARE * shortest.end else None)


def _ends_between_logs(good: Series, run: Series) -> bool:
    """Whether the run logs at other steps, and its next would have come after the baseline's end."""
    same_steps = np.array_equal(good.steps[(good.steps >= run.steps[0]) & (good.steps <= run.end)], run.steps)
    gap = typical_gap(run.steps)
    # A last step that comes sooner than the interval is the run's true end, counted from 0 or from 1.
    is_regular = len(run.steps) > 1 and run.steps[-1] - run.steps[-2] >= gap
    behind = int(run.steps[0] == 0 and good.steps[0] == 1)
    next_step = run.end + (gap + behind if is_regular else 2)
    return not same_steps and next_step > good.end


def check_holes(results: GateResults, name: str, good: list[Series], run: Series) -> None:
    """Fail a run that leaves out a stretch of steps. Logging less often than the baseline is allowed."""
    start = max(int(series.steps[0]) for series in good)
    end = min(series.end for series in good)
    edges = np.clip(np.append(start, run.steps), start, max(start, end))
    widest = int(np.diff(edges).argmax())
    good_gap = max(int(np.diff(series.steps).max(initial=0)) for series in good)
    # The lower median, so that a hole is not taken for the run's logging interval.
    own_gap = statistics.median_low(np.diff(run.steps).tolist()) if len(run.steps) > 2 else 0
    first, last = int(edges[widest]), int(edges[widest + 1])
    if last - first > max((end - start) / 10, 2 * good_gap, 2 * own_gap):
        results.measure(name, "widest gap", last - first, good_gap, (f"{last - first:,}", f"about {good_gap:,}"), False)
        message = f"{name} has no value between steps {first:,} and {last:,}, where the baseline has."
        results.fail("missing", name, message, first)


def check_unread(results: GateResults, name: str, good: list[Series], run: Run) -> None:
    """Say so if fields of a gated series were left out in reading. Blanks that may be NaN rule out a pass."""
    own_name = str(match_name(name, run.series))
    kept = len(run.series[own_name].steps)
    for entry in run.dropped:
        if entry.series != own_name:
            continue
        values = words.count(entry.fields, "value")
        if entry.why == "blank":
            _check_blanks(results, name, good, run, entry.step)
        elif entry.why == "not_understood":
            message = f"{values} of {name} could not be understood, and went unchecked."
            results.warn("missing", name, message, entry.step)
        elif entry.fields >= kept:
            message = f"Later lines of the log superseded {values} of {name}, and only {kept:,} were checked."
            results.warn("missing", name, message, entry.step)


def _check_blanks(results: GateResults, name: str, good: list[Series], run: Run, first_blank: int | None) -> None:
    band, own = band_of(good), run.find(name)
    if band is None or own is None:
        return
    row_steps = np.concatenate([series.steps for series in run.series.values()])
    if first_blank is not None:
        row_steps = np.append(row_steps, first_blank)
    blank_steps = np.setdiff1d(np.intersect1d(row_steps, band.steps), own.steps)
    if len(blank_steps):
        results.block(
            f"{name} is blank from step {blank_steps[0]:,}, where the good runs have values. "
            "pandas, among others, writes NaN that way.",
            "Write the log with NaN spelt out, as by to_csv(na_rep='nan').",
        )
