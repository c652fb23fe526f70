"""One side is zero wherever the two differ: finding which part of it."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from samerun.checkpoints.evidence import Evidence
from samerun.checkpoints.pair import Explanation, TensorPair
from samerun.checkpoints.places import axis_noun, element_at, runs, spans
from samerun.core import words
from samerun.core.boxes import Box, Shape, c_strides, flat_boxes
from samerun.core.dtypes import DType
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array, numbers

_LONGEST_AXIS = 1 << 22
_MOST_RUNS = 64
_MOST_SHARDS = 4096


class _Extent(NamedTuple):
    """Where the mismatches lie."""

    last: int
    touched: dict[int, Array]
    """For each axis that is not too long, which of its indices have one."""


def zeroed(pair: TensorPair, evidence: Evidence) -> Explanation | None:
    first = evidence.samples[0]
    for side, data in ((1, first.b), (0, first.a)):
        if data.strip(b"\0\x80"):  # A zero of any type has no bits set but for signs.
            continue
        tensor = pair.tensors[side]
        if _nonzero(tensor.dtype, np.frombuffer(data, tensor.dtype.bits))[0]:
            continue
        squares = evidence.differences.bb if side else evidence.differences.aa
        if not squares and _is_zero(pair, side, [Box.whole(tensor.grid)]):
            return Explanation("zeroed", f"{pair.options.names[side]} is all zero")
        extent = _extent(pair, side)
        if extent:
            return _describe(pair, side, evidence, extent)
    return None


def _extent(pair: TensorPair, side: int) -> _Extent | None:
    """Where the mismatches lie. None unless this side is zero at every one."""
    grid, last = pair.tensors[side].grid, 0
    touched = {axis: np.zeros(size, bool) for axis, size in enumerate(grid) if size <= _LONGEST_AXIS}
    for box, *items in pair.chunks():
        wrong = pair.mismatches(*items)
        if not wrong.any():
            continue
        if (wrong & _nonzero(pair.tensors[side].dtype, items[side])).any():
            return None
        last = sum(map(operator.mul, box.start, c_strides(grid))) + int(np.flatnonzero(wrong)[-1])
        for axis, flags in touched.items():
            others = tuple(other for other in range(len(grid)) if other != axis)
            flags[box.start[axis] : box.start[axis] + box.shape[axis]] |= wrong.any(others)
    return _Extent(last, touched)


def _describe(pair: TensorPair, side: int, evidence: Evidence, extent: _Extent) -> Explanation:
    name, other = pair.options.names[side], pair.options.names[1 - side]
    grid, mismatched = pair.tensors[side].grid, evidence.differences.mismatched
    if mismatched == 1:
        return Explanation("zeroed", f"{name}'s element {element_at(extent.last, grid)} is zero")
    for owner in (side, 1 - side):
        shards = _zero_shards(pair, side, owner, mismatched)
        if not shards:
            continue
        files = sorted(set(shards.values()))
        where = f"the {'shards' if len(shards) > 1 else 'shard'} in {words.some(files)}"
        file = None
        if owner != side:
            where = f"where {other} has {where}"
        elif len(files) == 1:
            file = pair.sources[side].describe(files[0])
        return Explanation("zeroed", f"{name}'s {_are(list(shards), grid)} zero: {where}", file)
    for boxes in _regions(extent, grid):
        if _is_zero(pair, side, boxes):
            return Explanation("zeroed", f"{name}'s {_are(boxes, grid)} zero")
    first, length = evidence.differences.first, extent.last + 1 - evidence.differences.first
    if _is_zero(pair, side, list(flat_boxes(grid, first, length))):
        return Explanation("zeroed", f"{name} has a run of {length:,} zeros, from flat position {first}")
    return Explanation("zeroed", f"{name} is {other} with {mismatched:,} scattered elements set to zero")


def _zero_shards(pair: TensorPair, side: int, owner: int, mismatched: int) -> dict[Box, str]:
    """Those of the owner's pieces in which this side is all zero, if they hold every mismatch."""
    pieces = pair.tensors[owner].pieces
    if not 1 < len(pieces) <= _MOST_SHARDS or len({piece.file for piece in pieces}) == 1:
        return {}
    boxes = {Box(piece.start, piece.shape): piece.file for piece in pieces if all(piece.shape)}
    shards, found = {}, 0
    for box in sorted(boxes):
        if not _is_zero(pair, side, [box]):
            continue
        count = sum(int(np.count_nonzero(pair.mismatches(a, b))) for _, a, b in pair.chunks(box))
        if count:
            shards[box] = boxes[box]
            found += count
    return shards if found == mismatched else {}


def _regions(extent: _Extent, grid: Shape) -> Iterator[list[Box]]:
    """Sets of boxes that hold every mismatch, the simplest first."""
    found = {axis: runs(np.flatnonzero(flags)) for axis, flags in extent.touched.items()}
    bounds = {axis: (each[0][0], each[-1][1]) for axis, each in found.items()}
    for axis, each in found.items():
        yield [_box(grid, {axis: bounds[axis]})]
        if 1 < len(each) <= _MOST_RUNS:
            yield [_box(grid, {axis: run}) for run in each]
    yield [_box(grid, bounds)]


def _box(grid: Shape, limits: dict[int, tuple[int, int]]) -> Box:
    ends = [limits.get(axis, (0, size)) for axis, size in enumerate(grid)]
    return Box(tuple(low for low, _ in ends), tuple(high - low for low, high in ends))


def _are(boxes: list[Box], grid: Shape) -> str:
    """The boxes as the subject of a sentence: "rows 512-1023 are"."""
    axes = set()
    for axis, size in enumerate(grid):
        if any(box.shape[axis] < size for box in boxes):
            axes.add(axis)
    if len(axes) != 1:
        return f"{words.some(list(map(str, boxes)))} {'is' if len(boxes) == 1 else 'are'}"
    (axis,) = axes
    ends = sorted((box.start[axis], box.start[axis] + box.shape[axis]) for box in boxes)
    merged = ends[:1]
    for low, high in ends[1:]:
        if low == merged[-1][1]:
            merged[-1] = (merged[-1][0], high)
        else:
            merged.append((low, high))
    one = sum(high - low for low, high in merged) == 1
    return f"{axis_noun(axis, len(grid), plural=not one)} {spans(merged)} {'is' if one else 'are'}"


def _is_zero(pair: TensorPair, side: int, boxes: list[Box]) -> bool:
    dtype = pair.tensors[side].dtype
    for box in boxes:
        for _, items in pair.side_chunks(side, box):
            if _nonzero(dtype, items).any():
                return False
    return True


def _nonzero(dtype: DType, items: Array) -> Array:
    if dtype.kind == "opaque":
        return np.asarray(items != np.zeros((), items.dtype))
    return np.asarray(numbers(dtype, items) != 0)
