"""The sum at the heart of the fingerprint, which any sharding can take in parts.

A tensor's C-order bytes are read as little-endian 32-bit words. Word j, from 0, is multiplied by output j of SplitMix64
with its lowest bit set, and the products are added modulo 2**64. The sum is linear, so a shard that holds only part of
a word counts the other bytes as zero. The factors are odd, so a change to one word always changes the sum.
"""

import numpy as np

from samerun.core.boxes import Box, Shape, c_strides
from samerun.core.numbers import Array
from samerun.kernels import native

MODULUS = 1 << 64

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_NUMPY_BYTES = 1 << 17  # stays in a core's cache through the rounds


def run_starts(box: Box, shape: Shape, itemsize: int) -> Array:
    """A box's bytes are runs of equal length in the whole tensor's. These are their offsets."""
    strides = [stride * itemsize for stride in c_strides(shape)]
    cut = max((axis for axis, size in enumerate(shape) if box.shape[axis] < size), default=0)
    starts = np.array([sum(start * stride for start, stride in zip(box.start, strides, strict=True))], "u8")
    for size, stride in zip(box.shape[:cut], strides, strict=False):
        starts = np.add.outer(starts, np.arange(size, dtype="u8") * np.uint64(stride)).reshape(-1)
    return starts


def sum_runs(data: Array, starts: Array) -> int:
    """What a box that is not empty adds to its tensor's sum. `data` holds its items in C order, flat."""
    return int(native.sum_runs(data, starts)) if native else sum_runs_with_numpy(data, starts)


def sum_runs_with_numpy(data: Array, starts: Array) -> int:
    runs = data.view("u1").reshape(len(starts), -1)
    rows = max(_NUMPY_BYTES // runs.shape[1], 1)
    total = 0
    for row in range(0, len(runs), rows):
        for column in range(0, runs.shape[1], _NUMPY_BYTES):
            part = runs[row : row + rows, column : column + _NUMPY_BYTES]
            first, lead = np.divmod(starts[row : row + rows] + np.uint64(column), np.uint64(4))
            words = np.zeros((len(part), (part.shape[1] + 6) // 4), "<u4")
            for offset in map(int, np.unique(lead)):
                words.view("u1")[lead == offset, offset : offset + part.shape[1]] = part[lead == offset]
            keys = np.add.outer(first, np.arange(1, words.shape[1] + 1, dtype="u8")) * _GOLDEN
            for shift, factor in _ROUNDS:
                keys ^= keys >> np.uint64(shift)
                keys *= np.uint64(factor)
            total += int(((keys | np.uint64(1)) * words).sum(dtype="u8"))
    return total % MODULUS
