"""From points in the order they were logged to series: restarts, repeats and disorder are settled here alone."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from samerun.core import words
from samerun.core.errors import UnsupportedError
from samerun.core.series import (
    LARGEST_STEP,
    MOST_SECONDS,
    Dropped,
    Floats,
    Run,
    Series,
    Steps,
    Why,
    plain_name,
    require_name,
)
from samerun.logs import numbers
from samerun.logs.shapes import HELD_OUT

_STEP_NAMES = (
    *("trainer/global_step", "train/global_step", "global_step", "step", "steps", "train/step", "train_step"),
    *("training_step", "current_steps", "optimizer_step", "iteration", "iterations", "iter", "it", "num_updates"),
    *("update", "updates", "batch", "batch_idx", "epoch", "epochs"),
)
_UNIT_IN_NAME = re.compile(r"[(\[](ns|us|ms|s|sec|min|h)[)\]]$|(?<!per)[_ ](ms)$")

# In a log with a row a value, the series' name is under the first of these; and the phase is often under the second.
NAME_KEYS = ("tag", "metric", "metric_name", "name", "key", "variable")
PHASE_KEYS = ("split", "phase", "mode", "stage")
_MOST_PHASES = 8

Logged = Mapping[str, tuple[ArrayLike, ArrayLike]]
"""Each name's steps and values, as logged."""


def step_name(names: Iterable[str], wanted: str | None, file: str) -> str | None:
    """Which of a table's columns or a record's keys counts the steps."""
    names = list(names)
    if wanted is not None:
        return require_name(wanted, names, file)
    by_plain = {plain_name(name).replace("_", ""): name for name in reversed(names)}
    for name in _STEP_NAMES:
        key = name.replace("_", "")
        if key in by_plain:
            return by_plain[key]
    return None


def step_among(counts: Mapping[str, int], rows: int, wanted: str | None, file: str) -> str | None:
    """As `step_name`, given how many rows have each name. A rare counter gives way to one that most rows have."""
    if wanted is not None:
        return step_name(counts, wanted, file)
    common = [name for name, count in counts.items() if 2 * count > rows and not plain_name(name).startswith("epoch")]
    return step_name(common, None, file) or step_name(counts, None, file)


def phase_key(columns: Mapping[str, Sequence[Any]]) -> str | None:
    """The column that tells phases apart: by its name, or by a value such as `val` among a few others."""
    for name in sorted(columns, key=lambda name: plain_name(name) not in PHASE_KEYS):
        is_named = plain_name(name) in PHASE_KEYS
        head = columns[name][0] if columns[name] else None
        holds_words = isinstance(head, str) and head.isalpha() and plain_name(name) not in NAME_KEYS
        if not (is_named or holds_words):
            continue
        values = set(map(str, columns[name]))
        has_held_out = len(values) <= _MOST_PHASES and any(re.fullmatch(HELD_OUT, value.lower()) for value in values)
        if len(values) > 1 and (is_named or has_held_out):
            return name
    return None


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


def dropped_from(why: Why, name: str | None, values: Floats, steps: Steps | None = None) -> Dropped:
    broken = ~np.isfinite(values)
    first = None if steps is None else int(steps[np.argmax(broken)])
    return Dropped(why, name, len(values), int(broken.sum()), first)


def dropped_texts(name: str | None, texts: list[str]) -> Dropped:
    """The numbers among some texts that found no place in a series."""
    found = [text for text in numbers.tidy_all(texts) if numbers.is_number(text)]
    nonfinite = sum("n" in text for text in found)  # of all numbers, only nan and inf have an n
    return Dropped("not_understood", name, len(found), nonfinite)


def build_run(
    location: str,
    format: str,
    logged: Logged,
    notes: Iterable[str] = (),
    dropped: Iterable[Dropped] = (),
    bookkeeping: Collection[str] = (),
    **fields: Any,
) -> Run:
    """Put each series in order, and note what that loses. `bookkeeping` are the writer's own, and get no such note."""
    run = Run(location=location, format=format, series={}, notes=list(notes), **fields)
    run.dropped = [entry for entry in dropped if entry.fields]
    affected: dict[str, list[str]] = {}
    for name, (steps, values) in logged.items():
        points = Series(np.asarray(steps, np.int64), np.asarray(values, np.float64))
        if not len(points.steps):
            continue
        if len(points.steps) > 2 and not points.steps.any():
            points = Series(np.arange(1, len(points.steps) + 1), points.values)
            if name not in bookkeeping:
                affected.setdefault("values were logged without a step, so they are counted", []).append(name)
        kept, note = _in_order(points)
        run.series[name] = points.where(kept)
        lost = len(points.steps) - len(kept)
        if lost:
            run.dropped.append(_superseded(name, points, kept))
            if note and name not in bookkeeping:
                affected.setdefault(note, []).append(f"{name}: {lost:,} of {len(points.steps):,} superseded")
        unit = _UNIT_IN_NAME.search(name)
        if unit:
            run.units.setdefault(name, unit[1] or unit[2])
    run.notes += [f"{note} ({words.some(names)})" for note, names in affected.items()]
    for entry in run.dropped:
        if entry.nonfinite:
            series = f" of {entry.series!r}" if entry.series else ""
            step = f", first at step {entry.step}" if entry.step is not None else ""
            run.notes.append(f"NaN or infinity is among the values{series} that were left out{step}")
    return run


def _in_order(points: Series) -> tuple[NDArray[np.intp], str | None]:
    """The positions of the points that count, by rising step; and why others do not, unless they only repeat."""
    if (np.diff(points.steps) > 0).all():
        return np.arange(len(points.steps)), None
    kept, note = _merge_repeats(points)
    steps = points.steps[kept]
    order = np.argsort(steps, kind="stable")
    if (np.diff(steps[order]) > 0).all():
        return kept[order], note
    # A step comes round again: the job went back to a checkpoint, and what it had logged past there is void.
    ahead = np.minimum.accumulate(steps[::-1])[::-1]
    stands = np.append(steps[:-1] < ahead[1:], True)
    return kept[stands], "steps go back, as after a restart, and the later values were kept"


def _merge_repeats(points: Series) -> tuple[NDArray[np.intp], str | None]:
    """The position of the last of each step's neighbouring points, or of a NaN among them: it may be another rank's."""
    steps, values = points
    last = np.append(steps[1:] != steps[:-1], True)
    group = np.cumsum(last) - last
    kept = np.flatnonzero(last)
    differ = not np.array_equal(values[kept][group], values, equal_nan=True)
    broken = np.flatnonzero(~np.isfinite(values))
    kept[group[broken]] = broken
    return kept, "a step has several values, and the last was kept" if differ else None


def _superseded(name: str, points: Series, kept: NDArray[np.intp]) -> Dropped:
    lost = points.where(np.delete(np.arange(len(points.steps)), kept))
    # A NaN is not lost while the series has one at that step.
    broken_steps = points.steps[kept][~np.isfinite(points.values[kept])]
    values = np.where(np.isin(lost.steps, broken_steps), 0, lost.values)
    return dropped_from("superseded", name, values, lost.steps)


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
