"""From points in the order they were logged to series: restarts, repeats and disorder are settled here alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samerun.core import words
from samerun.core.errors import UnsupportedError
from samerun.core.series import LARGEST_STEP, MOST_SECONDS, Floats, Run, Series, Steps, plain_name, require_name

_STEP_NAMES = (
    *("trainer/global_step", "train/global_step", "global_step", "step", "steps", "train/step", "train_step"),
    *("training_step", "current_steps", "optimizer_step", "iteration", "iterations", "iter", "it", "num_updates"),
    *("update", "updates", "batch", "batch_idx", "epoch", "epochs"),
)

# In a log with a row a value, the series' name is under the first of these; and the phase, if any, under the second.
NAME_KEYS = ("tag", "metric", "metric_name", "name", "key", "variable")
PHASE_KEYS = ("split", "phase", "mode", "stage")

Logged = Mapping[str, tuple[ArrayLike, ArrayLike]]
"""Each name's steps and values, as logged."""


def step_name(names: Iterable[str], wanted: str | None, file: str) -> str | None:
    """Which of a table's columns or a record's keys counts the steps."""
    names = list(names)
    if wanted is not None:
        return require_name(wanted, names, file)
    by_plain = {plain_name(name).replace("_", ""): name for name in reversed(names)}
    return next((by_plain[key] for name in _STEP_NAMES if (key := name.replace("_", "")) in by_plain), None)


def step_among(counts: Mapping[str, int], rows: int, wanted: str | None, file: str) -> str | None:
    """As `step_name`, given how many rows have each name. A rare counter gives way to one that most rows have."""
    common = [name for name, count in counts.items() if 2 * count > rows and not plain_name(name).startswith("epoch")]
    return (wanted is None and step_name(common, None, file)) or step_name(counts, wanted, file)


def whole_steps(numbers: ArrayLike, name: str, file: str) -> Steps:
    values = np.asarray(numbers, np.float64)
    bad = ~(np.abs(values) < LARGEST_STEP) | (values != np.round(values))
    if bad.any():
        raise UnsupportedError(
            f"{name!r} holds {values[bad][0]:g}, which is not a step: steps are whole numbers",
            file=file,
            fix="Name the column or key that counts steps with --step.",
        )
    return values.astype(np.int64)


def across_epochs(steps: Steps, epochs: Floats, notes: list[str]) -> Steps:
    """Count on where a log starts its steps again with each epoch. A restart does not raise the epoch."""
    latest = np.fmax.accumulate(epochs)
    turns = np.flatnonzero((steps[1:] < steps[:-1]) & (epochs[1:] > latest[:-1])) + 1
    if not len(turns):
        return steps
    notes.append("steps start again with each epoch, so they were counted on from the epoch before")
    added = np.zeros_like(steps)
    added[turns] = steps[turns - 1] + (steps[turns] == 0)
    return steps + np.cumsum(added)


def build_run(location: str, format: str, logged: Logged, notes: Iterable[str] = (), **fields: Any) -> Run:
    series, affected = {}, dict[str, list[str]]()
    for name, (steps, values) in logged.items():
        steps, values = np.asarray(steps, np.int64), np.asarray(values, np.float64)
        if len(steps):
            series[name], note = _in_order(steps, values)
            if note:
                affected.setdefault(note, []).append(name)
    notes = [*notes, *(f"{note} ({words.some(names)})" for note, names in affected.items())]
    return Run(location=location, format=format, series=series, notes=notes, **fields)


def _in_order(steps: Steps, values: Floats) -> tuple[Series, str | None]:
    moves = np.diff(steps)
    if (moves > 0).all():
        return Series(steps, values), None
    if len(steps) > 2 and not moves.any() and steps[0] == 0:
        return Series(np.arange(1, len(steps) + 1), values), "values were logged without a step, so they are counted"
    series, note = _merge_repeats(steps, values)
    order = np.argsort(series.steps, kind="stable")
    if (np.diff(series.steps[order]) > 0).all():
        return series.where(order), note
    # A step comes round again: the job went back to a checkpoint, and what it had logged past there is void.
    ahead = np.minimum.accumulate(series.steps[::-1])[::-1]
    kept = np.append(series.steps[:-1] < ahead[1:], True)
    return series.where(kept), "steps go back, as after a restart, and the later values were kept"


def _merge_repeats(steps: Steps, values: Floats) -> tuple[Series, str | None]:
    """Of neighbours at one step the last counts, except that nothing hides a NaN: they may be several ranks'."""
    last = np.append(steps[1:] != steps[:-1], True)
    group = np.cumsum(last) - last
    merged = values[last]
    differ = not np.array_equal(merged[group], values, equal_nan=True)
    broken = ~np.isfinite(values)
    merged[group[broken]] = values[broken]
    return Series(steps[last], merged), "a step has several values, and the last was kept" if differ else None


def timing_from(steps: ArrayLike, times: ArrayLike, start: float | None = None) -> dict[str, Any]:
    """The `Run` fields that follow from when each step was logged."""
    steps, times = np.asarray(steps, np.int64), np.asarray(times, np.float64)
    sane = np.abs(times) < MOST_SECONDS
    if not sane.any():
        return {}
    steps, times = steps[sane], times[sane]
    times = times - (times.min() if start is None else start)
    if not times.max() > 0:
        return {}
    order = np.lexsort((times, steps))
    last = order[np.append(np.diff(steps[order]) > 0, True)]
    return {"seconds": float(times.max()), "timer": "log", "clock": Series(steps[last], times[last])}
