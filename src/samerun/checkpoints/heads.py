"""A tensor's head is a checksum of its first items. It finds the tensor's copies under other keys without a search."""

from xxhash import xxh3_64_intdigest

from samerun.core.boxes import Box, Shape, slab_shape
from samerun.core.numbers import Array

Head = int | None
"""None if the first items are all one value."""
Heads = tuple[Head, Head]

_HEAD_BYTES = 32 << 10


def head_box(grid: Shape, itemsize: int) -> Box:
    return Box.whole(slab_shape(grid, _HEAD_BYTES // itemsize))


def heads_of(rows: Array, grid: Shape) -> list[Head]:
    """Each row holds the first items, in C order, of a tensor of this shape."""
    rows = rows[:, : head_box(grid, rows.itemsize).volume]
    heads: list[Head] = list(map(xxh3_64_intdigest, rows.view("u1")))
    for row in (rows[:, 0] == rows[:, -1]).nonzero()[0].tolist():
        if (rows[row] == rows[row, 0]).all():
            heads[row] = None
    return heads
