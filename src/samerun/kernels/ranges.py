"""Reading many ranges of an open file in one call.

A table of ranges is a C-order int64 array with a row for each: its offset in the file, its length, and its place in
the buffer. Rows that are sorted by offset and lie close together take one system call.
"""

import os

from samerun import kernels
from samerun.core.numbers import Array


def read_ranges(descriptor: int, table: Array, buffer: memoryview) -> bool:
    """False if the file ends before a range does. Raises OSError."""
    if kernels.native:
        return bool(kernels.native.read_ranges(descriptor, table, buffer))
    rows = table.tolist()
    return all(read_fully(descriptor, offset, buffer[place : place + length]) for offset, length, place in rows)


def read_fully(descriptor: int, offset: int, buffer: memoryview) -> bool:
    """False if the file ends before the buffer is full. Raises OSError."""
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if count == 0:
            return False
        buffer, offset = buffer[count:], offset + count
    return True
