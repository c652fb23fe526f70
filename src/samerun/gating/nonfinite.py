"""NaN and infinities anywhere in a log: in gated series, in the others, and in what the reader dropped."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from samerun.core import words
from samerun.core.series import IN_BRACKETS, Run, Series, Steps, match_name
from samerun.gating import names as naming
from samerun.gating.align import stretches
from samerun.gating.baseline import Baseline, NonFinite
from samerun.gating.gate_results import GateResults

# A loss scaler halves its scale at each overflow, and starts at 2**32 at most.
_LONGEST_OVERFLOW_STEPS = 32
_MOST_OVERFLOW_SHARE = 0.2
# pandas saves NaN in these as an empty cell or a null.
_FORMATS_WITH_BLANKS = ("table", "json", "jsonl")

_RECORD_IT = "If good runs have such values too, record one: samerun baseline --add"


class _Pattern(NamedTuple):
    """Where a series is not finite. Lengths are numbers of points in a row."""

    at_start: int
    inner: list[int]
    at_end: int
    """A series that is never finite has its whole length both here and at the start."""
    longest_in_steps: int
    ever_finite: bool

    @property
    def longest(self) -> int:
        return max(self.at_start, self.at_end, *self.inner)

    def recovers(self, usual_at_end: int = 0) -> bool:
        """True unless the series ends in a longer stretch than any from which it came back."""
        came_back = self.at_start > 0 and self.ever_finite
        return self.at_end <= max([usual_at_end, int(came_back), *self.inner])


def _pattern(series: Series) -> _Pattern | None:
    found = stretches(~np.isfinite(series.values))
    if not found:
        return None
    size = len(series.steps)
    return _Pattern(
        at_start=found[0].stop if found[0].start == 0 else 0,
        inner=[part.stop - part.start for part in found if part.start > 0 and part.stop < size],
        at_end=size - found[-1].start if found[-1].stop == size else 0,
        longest_in_steps=max(int(np.ptp(series.steps[part])) for part in found),
        ever_finite=found[0] != slice(0, size),
    )


def summarise(run: Run) -> dict[str, NonFinite]:
    """What a baseline keeps of a good run's series that are not finite somewhere."""
    patterns = {name: _pattern(series) for name, series in run.series.items()}
    return {name: NonFinite(found.longest, found.at_end) for name, found in patterns.items() if found}


def never_blank(run: Run, gated: Collection[str]) -> list[str]:
    """What a baseline keeps to tell a blank that stands for NaN from a series that is only logged now and then."""
    if run.format not in _FORMATS_WITH_BLANKS:
        return []
    rows = _row_steps(run)
    return [name for name, series in run.series.items() if name not in gated and np.array_equal(series.steps, rows)]


def _row_steps(run: Run) -> Steps:
    return max((series.steps for series in run.series.values()), key=len)


def check_blanks(results: GateResults, baseline: Baseline, run: Run) -> None:
    """Rule out a pass if a series that is not gated has blanks, and had none in any good run."""
    if run.format not in _FORMATS_WITH_BLANKS or not run.series:
        return
    rows = _row_steps(run)
    always_filled = [set(good.never_blank) for good in baseline.runs]
    for name in sorted(set.intersection(*always_filled)):
        series = run.find(name)
        if series is None and not any(entry.why == "blank" and entry.series == name for entry in run.dropped):
            continue
        filled = Series(rows, np.where(np.isin(rows, series.steps if series else []), 0, np.nan))
        pattern = _pattern(filled)
        if pattern is None:
            continue
        step = int(rows[np.isnan(filled.values)][0])
        message = f"{name} is blank from step {step:,}, and never in the good runs. pandas writes NaN that way."
        if naming.is_of_gradients(name) and _is_overflow(filled, pattern):
            results.warn("nonfinite", name, message, step)
        else:
            results.block(message, f"Write the log with NaN spelt out, as by to_csv(na_rep='nan'). {_RECORD_IT}")


def check_gated(results: GateResults, name: str, series: Series, fix: str | None = None) -> None:
    """Fail if any value is not finite."""
    broken = series.where(~np.isfinite(series.values))
    count = len(broken.steps)
    if count:
        results.measure(name, "values not finite", count, 0, (f"{count:,}", "0"), False)
        results.fail("nonfinite", name, _describe(name, series), int(broken.steps[0]), fix)


def check_others(results: GateResults, baseline: Baseline, run: Run, names: list[str]) -> list[str]:
    """Fail on non-finite values that the good runs do not have, in the series that are not gated.

    Returns the series that pass only because the baseline does not record what its runs had.
    """
    recorded = [good.nonfinite for good in baseline.runs if good.nonfinite is not None]
    unexplained = []
    for name in names:
        series = run.series[name]
        pattern = _pattern(series)
        if pattern is None or _as_in_good_runs(name, pattern, recorded):
            continue
        step = int(series.steps[~np.isfinite(series.values)][0])
        if naming.is_of_gradients(name) and (_is_overflow(series, pattern) or _is_running_average(run, name)):
            message = f"{_describe(name, series)} Training goes on, as after a loss scaler's overflow."
            results.warn("nonfinite", name, message, step)
        elif not recorded and _is_placeholder(series, pattern):
            message = f"{_describe(name, series)} The baseline does not record whether that is usual."
            if _has_no_gradient(name, pattern):
                results.block(message, _RECORD_IT)
            else:
                results.warn("nonfinite", name, message, step)
                unexplained.append(name)
        else:
            check_gated(results, name, series, _RECORD_IT if pattern.recovers() else None)
    return unexplained


def check_dropped(results: GateResults, baseline: Baseline, run: Run) -> None:
    """Rule out a pass if the log holds a non-finite value that is in no series, unless a good run's did too."""
    entries = [entry for entry in run.dropped if entry.nonfinite]
    usual = max(good.dropped_nonfinite for good in baseline.runs)
    more_than_usual = sum(entry.nonfinite for entry in entries) > usual
    for entry in entries:
        gated_name = entry.series and match_name(entry.series, baseline.gated)
        if not (gated_name or more_than_usual):
            continue
        count = words.count(entry.nonfinite, "non-finite value")
        where = "" if entry.step is None else f", from step {entry.step:,}"
        if entry.series and entry.why == "superseded":
            name = gated_name or entry.series
            results.measure(name, "superseded, not finite", entry.nonfinite, 0, (f"{entry.nonfinite:,}", "0"), False)
            message = f"{name} had {count}{where}, which later lines of the log superseded."
            results.fail("nonfinite", name, message, entry.step)
        else:
            message = f"The log holds {count}{where} that could not be placed in a series."
            results.block(message, f"Read such lines with --pattern. {_RECORD_IT}")


def _as_in_good_runs(name: str, pattern: _Pattern, recorded: list[dict[str, NonFinite]]) -> bool:
    """True if a good run has such values too, in stretches at least half as long, and ends no better."""
    good = []
    for by_name in recorded:
        found = match_name(name, by_name)
        if found is not None:
            good.append(by_name[found])
    if not good:
        return False
    usual_at_end = max(1, 2 * max(each.at_end for each in good))
    return pattern.longest <= 2 * max(each.longest for each in good) and pattern.recovers(usual_at_end)


def _is_overflow(series: Series, pattern: _Pattern) -> bool:
    """True for stretches that are short and, once the scale has settled at the start, rare."""
    later = sum(pattern.inner) + pattern.at_end
    is_rare = later <= max(2, _MOST_OVERFLOW_SHARE * len(series.steps))
    return pattern.recovers() and is_rare and pattern.longest_in_steps <= _LONGEST_OVERFLOW_STEPS


def _is_running_average(run: Run, name: str) -> bool:
    """True for a running average, as in `grad_norm 2.1 (inf)`, beside its own series. One overflow spoils it for long.

    That series is checked in its own right.
    """
    own_name = name.removesuffix(IN_BRACKETS)
    return own_name != name and own_name in run.series


def _has_no_gradient(name: str, pattern: _Pattern) -> bool:
    """True for a gradient's statistic that is never finite, as when the weights are NaN from the start."""
    return naming.is_of_gradients(name) and not pattern.ever_finite


def _is_placeholder(series: Series, pattern: _Pattern) -> bool:
    """True if NaN may stand for "not measured": it comes only before the first value, or at most of the steps."""
    missing = int((~np.isfinite(series.values)).sum())
    return missing == pattern.at_start or (2 * missing >= len(series.steps) and pattern.recovers())


def _describe(name: str, series: Series) -> str:
    broken = series.where(~np.isfinite(series.values))
    later = len(broken.steps) - 1
    more = f", and not finite at {words.count(later, 'later step')}" if later else ""
    return f"{name} is {broken.values[0]} at step {broken.steps[0]:,}{more}."
