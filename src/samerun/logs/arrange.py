"""From a table's or a JSON log's columns to series."""

from collections.abc import Mapping

import numpy as np

from samerun.core.series import Series
from samerun.logs import counters, shapes
from samerun.logs.shapes import Column


def by_step(
    columns: Mapping[str, Column], rows: int, counts: Column, epochs: Column | None, notes: list[str]
) -> dict[str, Series]:
    """`counts` is the log's step column, and `rows` how many rows the log has."""
    found = counters.Counters.none(rows)
    found.counts[counts.rows] = counts.values
    if epochs:
        found.epochs[epochs.rows] = np.where(np.isfinite(epochs.values), epochs.values, np.nan)
    row_shapes = shapes.find_shapes(columns, rows)
    placed = counters.place(found, row_shapes.commonest_first)
    notes += placed.notes
    steps = counters.whole(placed.steps)
    logged = {}
    for name, (column, at) in shapes.split(columns, row_shapes, steps).items():
        logged[name] = Series(steps[columns[column].rows[at]], columns[column].values[at])
    return logged
