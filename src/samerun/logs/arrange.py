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


def counted(columns: Mapping[str, Column], rows: int, *, by_shape: bool) -> dict[str, Series]:
    """For a log that names no step: each series' values are counted from 1."""
    values = {name: column.values for name, column in columns.items()}
    if by_shape:
        row_shapes = shapes.find_shapes(columns, rows)
        parts = shapes.split(columns, row_shapes, None)
        values = {name: columns[column].values[at] for name, (column, at) in parts.items()}
    return {name: Series(np.arange(1, len(its) + 1), its) for name, its in values.items()}
