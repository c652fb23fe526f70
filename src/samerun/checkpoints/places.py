"""Parts of a tensor, in words."""

from samerun.core import words
from samerun.core.boxes import Shape, c_strides
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array

Span = tuple[int, int]
"""From the first index to one past the last."""


def axis_noun(axis: int, dimensions: int, *, plural: bool = False) -> str:
    if dimensions == 1:
        noun = "element"
    elif axis == 0:
        noun = "row"
    elif dimensions == 2:
        noun = "column"
    else:
        noun = f"axis-{axis} slice"
    return f"{noun}s" if plural else noun


def element_at(position: int, grid: Shape) -> str:
    """The index of a flat position, as in `[3, 0]`."""
    return str([position // stride % size for size, stride in zip(grid, c_strides(grid), strict=True)])


def runs(indices: Array) -> list[Span]:
    """Stretches in which each index is one more than the last."""
    breaks = np.flatnonzero(np.diff(indices) != 1)
    firsts, lasts = indices[np.r_[0, breaks + 1]], indices[np.r_[breaks, -1]]
    return list(zip(firsts.tolist(), (lasts + 1).tolist(), strict=True))


def spans(each: list[Span], limit: int = 4) -> str:
    return words.some([str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in each], limit)
