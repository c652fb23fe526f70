"""Where in a tensor the mismatches lie, coarsely enough to draw."""

import math
from typing import Any

import numpy as np

from samerun.checkpoints.pair import Pair
from samerun.core.boxes import c_strides

_MOST_CELLS = 48


def mismatch_map(pair: Pair) -> dict[str, Any]:
    """Counts for each cell of the tensor seen as a matrix: its first axis by all the others."""
    grid = pair.tensors[0].grid
    rows = grid[0] if len(grid) > 1 else 1
    columns = math.prod(grid) // rows
    row_step, column_step = -(-rows // _MOST_CELLS), -(-columns // _MOST_CELLS)
    counts = np.zeros((-(-rows // row_step), -(-columns // column_step)), "i8")
    for box, a, b in pair.chunks():
        # A chunk is whole rows, or a part of one.
        row, column = divmod(sum(s * stride for s, stride in zip(box.start, c_strides(grid), strict=True)), columns)
        wrong = pair.mismatches(a, b).reshape(-1, min(a.size, columns))
        for axis, first, step in ((1, column, column_step), (0, row, row_step)):
            cuts = np.maximum(np.arange(-(first % step), wrong.shape[axis], step), 0)
            wrong = np.add.reduceat(wrong, cuts, axis, dtype="i8")
        top, left = row // row_step, column // column_step
        counts[top : top + wrong.shape[0], left : left + wrong.shape[1]] += wrong
    return {
        "rows": counts.shape[0],
        "columns": counts.shape[1],
        "row_step": row_step,
        "column_step": column_step,
        "counts": counts.tolist(),
    }
