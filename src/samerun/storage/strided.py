"""Reading a strided array: its runs in stored order and in one call, then a copy into the order that is wanted."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from samerun.core.boxes import Shape
from samerun.core.numbers import Array
from samerun.core.source import Range
from samerun.kernels.transpose import copy

if TYPE_CHECKING:
    from samerun.storage.store import Store

_CHEAP_GAP_BYTES = 256  # reading through such a gap costs less than one more range does
_MOST_STAGED_BYTES = 8 << 20
_MOST_RUNS = 1 << 16
_FEW_RUNS = 16


class _Runs(NamedTuple):
    """A run is one range of the file. It holds all the items that have the same index on each of the outer axes."""

    length: int
    outer: list[int]
    """From the shortest stride to the longest."""


def read_strided(store: "Store", whole: Range, offset: int, strides: Shape, out: Array) -> None:
    """`Source.read_strided` states the contract."""
    runs = _runs(out, strides)
    count = math.prod(out.shape[axis] for axis in runs.outer)
    if count > _MOST_RUNS or count * runs.length > max(_MOST_STAGED_BYTES, out.itemsize):
        axis = max((axis for axis, size in enumerate(out.shape) if size > 1), key=strides.__getitem__)
        half = out.shape[axis] // 2
        first, second = np.split(out, [half], axis)
        read_strided(store, whole, offset, strides, first)
        read_strided(store, whole, offset + half * strides[axis], strides, second)
        return

    starts, staged_strides = np.array([offset], "i8"), list(strides)
    for axis in runs.outer:
        staged_strides[axis] = len(starts) * runs.length
        starts = np.add.outer(np.arange(out.shape[axis]) * strides[axis], starts).reshape(-1)
    table = np.stack([starts, np.full(count, runs.length), np.arange(count) * runs.length], axis=1)
    if count > _FEW_RUNS:
        store = store.for_scattered_reads(Range(whole.file, offset, int(starts[-1]) + runs.length - offset), whole)

    in_order = all(size == 1 or a == b for size, a, b in zip(out.shape, out.strides, staged_strides, strict=True))
    if in_order and out.flags.c_contiguous:
        store.read_ranges(whole.file, table, out.reshape(-1).view("u1").data)
        return
    staged = np.empty(count * runs.length, "u1")
    store.read_ranges(whole.file, table, staged.data)
    copy(out, np.ndarray(out.shape, out.dtype, staged, strides=staged_strides))


def _runs(out: Array, strides: Shape) -> _Runs:
    axes = sorted((axis for axis, size in enumerate(out.shape) if size > 1), key=strides.__getitem__)
    length = out.itemsize
    while axes and strides[axes[0]] <= length + _CHEAP_GAP_BYTES:
        axis = axes.pop(0)
        length += (out.shape[axis] - 1) * strides[axis]
    return _Runs(length, axes)
