"""A tensor's head is a checksum of its first items. It finds the tensor's copies under other keys without a search."""

from xxhash import xxh3_64_intdigest

from samerun.core.boxes import Box, Shape, slab_shape
from samerun.core.rows import Rows

Head = int | None
"""None if the first items are all one value."""
Heads = tuple[Head, Head]

_HEAD_BYTES = 32 << 10


def head_box(grid: Shape, itemsize: int) -> Box:
    return Box.whole(slab_shape(grid, _HEAD_BYTES // itemsize))


def heads_of(rows: Rows, grid: Shape) -> list[Head]:
    """Each row holds the first items, in C order, of a tensor of this shape."""
    data, itemsize = rows.data, rows.dtype.itemsize
    items = head_box(grid, itemsize).volume
    length = items * itemsize
    firsts = [data[start : start + length] for start in range(0, len(data), rows.row_bytes)]
    heads: list[Head] = list(map(xxh3_64_intdigest, firsts))
    for row, first in enumerate(firsts):
        # Comparing one byte first spares nearly every row the whole comparison.
        if first[0] == first[-itemsize] and first.tobytes() == first[:itemsize].tobytes() * items:
            heads[row] = None
    return heads
