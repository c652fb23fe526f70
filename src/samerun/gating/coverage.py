"""Whether a run has finite values at the steps that the good runs cover."""

import statistics

import numpy as np

from samerun.core import words
from samerun.core.series import Series
from samerun.gating.align import typical_gap
from samerun.gating.gate_results import GateResults

# However much the good runs differ in length, a run must reach this share of the shortest.
SHORTEST_SHARE = 0.7


def check_finite(results: GateResults, name: str, run: Series) -> None:
    broken = run.where(~np.isfinite(run.values))
    if count := len(broken.steps):
        step = int(broken.steps[0])
        results.measure(name, "values not finite", count, 0, (f"{count:,}", "0"), False)
        later = f", and not finite at {words.count(count - 1, 'later step')}" if count > 1 else ""
        results.fail("nonfinite", name, f"{name} is {broken.values[0]} at step {step:,}{later}.", step)


def lengths_differ(good: list[Series]) -> bool:
    """Whether the good runs stop at a target, rather than at a step that they log in different ways."""
    ends = [series.end for series in good]
    return len(set(ends)) > 1 and 2 * (max(ends) - min(ends)) > max(typical_gap(series.steps) for series in good)


def check_length(results: GateResults, name: str, good: list[Series], run: Series) -> None:
    shortest = min(good, key=lambda series: series.end)
    if run.end >= shortest.end or _ends_between_logs(shortest, run):
        return
    needed, longest = shortest.end, max(series.end for series in good)
    if lengths_differ(good):
        start = min(int(shortest.steps[0]), needed)
        needed = max(start + int(SHORTEST_SHARE * (needed - start)), needed - 2 * (longest - needed))
    where = f"step {longest:,}" if shortest.end == longest else f"steps {shortest.end:,} to {longest:,}"
    message = f"{name} stops at step {run.end:,}; the baseline ends at {where}."
    if results.measure(name, "last step", run.end, needed, (f"{run.end:,}", f">= {needed:,}"), run.end >= needed):
        results.warn("missing", name, message, run.end)
    else:
        fix = "If it stopped at a target, and is a good run, record it too: samerun baseline --add"
        results.fail("missing", name, message, run.end, fix if run.end >= SHORTEST_SHARE * shortest.end else None)


def _ends_between_logs(good: Series, run: Series) -> bool:
    """Whether the run logs at other steps, and its next would have come after the baseline's end."""
    same_steps = np.array_equal(good.steps[(good.steps >= run.steps[0]) & (good.steps <= run.end)], run.steps)
    gap = typical_gap(run.steps)
    # A last step out of rhythm is the run's true end, counted from 0 or from 1.
    in_rhythm = len(run.steps) > 1 and run.steps[-1] - run.steps[-2] >= gap
    behind = int(run.steps[0] == 0 and good.steps[0] == 1)
    return not same_steps and run.end + (gap + behind if in_rhythm else 2) > good.end


def check_holes(results: GateResults, name: str, good: list[Series], run: Series) -> None:
    """A run may log less often than the baseline, but it may not leave out a stretch."""
    start, end = max(int(series.steps[0]) for series in good), min(series.end for series in good)
    edges = np.clip(np.append(start, run.steps), start, max(start, end))
    widest = int(np.diff(edges).argmax())
    good_gap = max(int(np.diff(series.steps).max(initial=0)) for series in good)
    # The lower median, so that a hole cannot pass for the run's own rhythm.
    own_gap = statistics.median_low(np.diff(run.steps).tolist()) if len(run.steps) > 2 else 0
    if edges[widest + 1] - edges[widest] > max((end - start) / 10, 2 * good_gap, 2 * own_gap):
        first, last = int(edges[widest]), int(edges[widest + 1])
        results.measure(name, "widest gap", last - first, good_gap, (f"{last - first:,}", f"about {good_gap:,}"), False)
        message = f"{name} has no value between steps {first:,} and {last:,}, where the baseline has."
        results.fail("missing", name, message, first)
