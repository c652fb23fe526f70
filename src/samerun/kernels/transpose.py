"""Copying between two arrays that lie in memory in different orders. NumPy misses the cache at every item there."""

from samerun import kernels
from samerun.core.numbers import Array

_SHORTEST_SIDE = 8


def copy(out: Array, source: Array) -> None:
    """`out[...] = source`, for arrays of one shape and type that do not overlap."""
    rows, columns = _adjacent_axis(out), _adjacent_axis(source)
    if not kernels.native or rows is None or columns is None or rows == columns or out.itemsize not in (1, 2, 4, 8):
        out[...] = source
        return
    others = [axis for axis in range(out.ndim) if axis not in (rows, columns)]
    order = [*others, rows, columns]
    kernels.native.transpose(out.transpose(order), source.transpose(order))


def _adjacent_axis(array: Array) -> int | None:
    """The axis along which items follow one another in memory, if it is long enough to matter."""
    for axis, stride in enumerate(array.strides):
        if stride == array.itemsize and array.shape[axis] >= _SHORTEST_SIDE:
            return axis
    return None
