"""Where in a tensor the mismatches lie and how large they are, coarsely enough to draw."""

import math
from typing import Any

from samerun.checkpoints.pair import TensorPair
from samerun.core.boxes import c_strides
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array, widened

_MOST_CELLS = 48


def mismatch_map(pair: TensorPair) -> dict[str, Any]:
    """Figures for each cell of the tensor seen as a matrix: its first axis by all the others."""
    first, second = pair.tensors
    rows = first.grid[0] if len(first.grid) > 1 else 1
    columns = math.prod(first.grid) // rows
    steps = -(-rows // _MOST_CELLS), -(-columns // _MOST_CELLS)
    counts = np.zeros((-(-rows // steps[0]), -(-columns // steps[1])), "i8")
    squares = np.zeros(counts.shape)
    has_sizes = first.dtype.kind != "opaque"
    for box, a, b in pair.chunks():
        # A chunk is whole rows, or a part of one.
        position = sum(start * stride for start, stride in zip(box.start, c_strides(first.grid), strict=True))
        corner = divmod(position, columns)
        wrong = pair.mismatches(a, b).reshape(-1, min(a.size, columns))
        _add_to_cells(counts, wrong, corner, steps)
        if has_sizes:
            with np.errstate(all="ignore"):
                distance = np.abs(widened(first.dtype, a) - widened(second.dtype, b)).reshape(wrong.shape)
                _add_to_cells(squares, np.where(wrong, distance**2, 0), corner, steps)
    cells = {"rows": len(counts), "columns": counts.shape[1], "row_step": steps[0], "column_step": steps[1]}
    sizes = {"rms": _rounded(np.sqrt(squares / np.maximum(counts, 1)))} if has_sizes else {}
    return {**cells, "counts": counts.tolist(), **sizes}


def _add_to_cells(cells: Array, values: Array, corner: tuple[int, int], steps: tuple[int, int]) -> None:
    """`values` is a part of the matrix that starts at `corner`. A cell spans `steps` rows and columns."""
    for axis in (1, 0):
        cuts = np.arange(-(corner[axis] % steps[axis]), values.shape[axis], steps[axis])
        values = np.add.reduceat(values, np.maximum(cuts, 0), axis, dtype=cells.dtype)
    top, left = corner[0] // steps[0], corner[1] // steps[1]
    cells[top : top + values.shape[0], left : left + values.shape[1]] += values


def _rounded(sizes: Array) -> list[list[float]]:
    rounded = []
    for row in sizes.tolist():
        rounded.append([float(f"{size:.3g}") for size in row])
    return rounded
