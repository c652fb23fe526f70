"""From the counters that a log's rows carry to one step for each row.

The main shape, as a rule the training line, sets the steps. Each other shape is placed by what its own counter does.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun.core.series import LARGEST_STEP, Floats, Steps
from samerun.logs.shapes import Rows, RowShape


@dataclass
class Counters:
    """For each row, and NaN where it has none. `Epoch 2 [10/40]` has the count 10, the total 40 and the epoch 2."""

    counts: Floats
    totals: Floats
    epochs: Floats

    @classmethod
    def none(cls, rows: int) -> "Counters":
        return cls(np.full(rows, np.nan), np.full(rows, np.nan), np.full(rows, np.nan))


class Placed(NamedTuple):
    steps: Floats
    """For each row. NaN before the first step, for a row that has no count."""
    main: Rows
    notes: list[str]


def place(counters: Counters, shapes: list[RowShape]) -> Placed:
    """A row without a count takes the step of the main row before it."""
    steps = np.full(len(counters.counts), np.nan)
    counted = {}
    for shape in shapes:
        rows = shape.rows[~np.isnan(counters.counts[shape.rows])]
        if len(rows):
            counted[shape] = rows
    if not counted:
        return Placed(steps, np.empty(0, np.intp), [])
    leader = max(counted, key=lambda shape: (len(counted[shape]) > 1, shape.has_training_loss, len(counted[shape])))
    same_total = set()
    main_total = counters.totals[counted[leader][0]]
    for shape, rows in counted.items():
        if np.array_equal(counters.totals[rows[0]], main_total, equal_nan=True):
            same_total.add(shape)
    variants = [shape for shape in counted if shape in same_total and shape.is_variant_of(leader)]
    main = np.sort(np.concatenate([counted.pop(shape) for shape in variants]))

    epochs = np.nan_to_num(fill_forward(counters.epochs), nan=-1)
    if np.ptp(epochs[main]) == 0:
        epochs[main] = _unnamed_epochs(counters.counts[main])
        epochs = fill_forward(np.where(np.isin(np.arange(len(epochs)), main), epochs, np.nan))
    offsets = _offsets(counters, main, epochs[main])
    steps[main] = counters.counts[main] + offsets
    steps = fill_forward(steps)
    notes = []
    if offsets.any():
        notes.append("steps start again with each epoch, so they were counted on from the epoch before")

    known_epochs, first_rows = np.unique(epochs[main], return_index=True)
    main_steps = np.unique(steps[main])
    for shape, rows in counted.items():
        counts, before = counters.counts[rows], np.nan_to_num(steps[rows], nan=-1)
        if np.ptp(counts) == 0 and (np.ptp(before) > 0 or offsets.any()) and before.min() >= 0:
            continue  # a count that never changes, such as the number of validation batches, is no step
        in_epoch = counts + np.interp(np.nan_to_num(epochs[rows]), known_epochs, offsets[first_rows])
        if shape in same_total and _all_among(in_epoch, main_steps):
            steps[rows] = in_epoch
        else:
            steps[rows] = counts + _offsets(counters, rows, before)
    return Placed(steps, main, notes)


def whole(steps: Floats) -> Steps:
    return np.clip(np.nan_to_num(steps), -LARGEST_STEP, LARGEST_STEP).astype(np.int64)


def fill_forward(values: Floats) -> Floats:
    """Each NaN is replaced by the last number before it, if there is one."""
    places: NDArray[np.intp] = np.where(np.isnan(values), 0, np.arange(len(values)))
    return values[np.maximum.accumulate(places)]


def _all_among(values: Floats, ordered: Floats) -> bool:
    places = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return bool((ordered[places] == values).all())


def _offsets(counters: Counters, rows: Rows, epochs: Floats) -> Floats:
    """What to add to each count, where the count begins again under a rising epoch. A restart does not raise it."""
    counts = counters.counts[rows]
    _, first_rows, epoch_of = np.unique(epochs, return_index=True, return_inverse=True)
    highest, totals = np.full((2, len(first_rows)), -np.inf)
    np.maximum.at(highest, epoch_of, counts)
    np.fmax.at(totals, epoch_of, counters.totals[rows])
    firsts = counts[first_rows]
    falls = np.append(False, np.diff(counts) < 0)
    begins_again = falls[first_rows[1:]] & (firsts[1:] < highest[:-1])
    # One row that was logged late does not make a counter begin again.
    if not begins_again.any() or (begins_again.mean() < 0.5 and len(np.unique(counts)) == len(counts)):
        return np.zeros(len(rows))
    lengths = np.maximum(totals[:-1], highest[:-1] + (firsts[1:] == 0))
    offsets: Floats = np.append(0, np.cumsum(lengths * begins_again))[epoch_of]
    return offsets


def _unnamed_epochs(counts: Floats) -> Steps:
    """Each row's epoch, if the count runs over the same range three times or more, as restarts would not. Else 0."""
    laps = np.append(0, np.cumsum(np.diff(counts) < 0))
    ends = np.flatnonzero(np.diff(laps))
    same_range = (counts[ends] == counts.max()).all() and (counts[ends + 1] == counts[0]).all()
    return laps if len(ends) > 1 and same_range else np.zeros_like(laps)
