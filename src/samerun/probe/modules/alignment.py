"""Making the tensor that B should have out of A's, which may be cut into other batches, or between other ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .recording import RecordedPass, StoredTensor, decoded
from .values import Array, Shape

Fetch = Callable[[RecordedPass], StoredTensor | None]
"""Gives one pass's version of a tensor."""

_CHANNEL_ORDERS = ((0, 2, 3, 1), (0, 3, 1, 2))


class RowMap(NamedTuple):
    """Where each of B's rows lies in A's passes. A row is a sample, or a token."""

    passes: Sequence[RecordedPass]
    sizes: Sequence[int] = ()
    """How many rows each of the passes has."""
    rows: Array | None = None
    """For each row of B, its place among the rows of all the passes, or -1. None if B has just the first pass."""

    @property
    def is_whole(self) -> bool:
        return self.rows is None

    def first_source(self) -> RecordedPass:
        """The pass that has the first of B's rows that was found."""
        if self.rows is None:
            return self.passes[0]
        return self.passes[int(np.searchsorted(np.cumsum(self.sizes), self.rows[self.rows >= 0][0], "right"))]


class Alignment(NamedTuple):
    row_map: RowMap
    axis: int = 0
    """The axis along which the rows run."""
    cut: tuple[int, int, int] | None = None
    """B has a shard: along this axis, this one of so many."""
    join: int | None = None
    """A's ranks have shards along this axis."""
    order: tuple[int, ...] | None = None
    """B has the axes in this order."""

    def take(self, fetch: Fetch, own: Array) -> Array | None:
        """A's values in the shape of `own`, which also fills the rows that A lacks. None if the shapes do not fit."""
        parts = [self._part(each, fetch) for each in self.row_map.passes]
        if self.row_map.rows is not None:
            return self._gathered(parts, self.row_map.rows, own)
        if parts[0] is None or not _is_reshape(parts[0].shape, own.shape):
            return None
        return decoded(parts[0]).reshape(own.shape)

    def _part(self, source: RecordedPass, fetch: Fetch) -> Array | None:
        stored = fetch(source)
        if stored is None:
            return None
        part = stored.raw()
        if self.join is not None:
            shards = [shard for shard in map(fetch, source.siblings) if shard and shard.shape == stored.shape]
            return np.concatenate([shard.raw() for shard in shards], self.join) if self.join < part.ndim else None
        if self.cut is not None:
            axis, index, count = self.cut
            return np.array_split(part, count, axis)[index] if axis < part.ndim else None
        if self.order is not None:
            return part.transpose(self.order) if part.ndim == len(self.order) else None
        return part

    def _gathered(self, parts: list[Array | None], rows: Array, own: Array) -> Array | None:
        if not _has_rows(own.shape[self.axis :], len(rows)):
            return None
        outer = math.prod(own.shape[: self.axis])
        width = own.size // outer // len(rows)
        result = own.astype("f4" if own.dtype == "f2" else own.dtype).reshape(outer, len(rows), width)
        first = 0
        for part, size in zip(parts, self.row_map.sizes, strict=True):
            chosen = (rows >= first) & (rows < first + size)
            if chosen.any():
                if part is None or part.shape[: self.axis] != own.shape[: self.axis]:
                    return None
                if part.size != outer * size * width or not _has_rows(part.shape[self.axis :], size):
                    return None
                result[:, chosen] = decoded(part.reshape(outer, size, width)[:, rows[chosen] - first])
            first += size
        return result.reshape(own.shape)


def alignments(row_maps: Sequence[RowMap], ndim: int, world: int) -> Iterator[Alignment]:
    """Every way in which a tensor of B may lie in A's, the plainest first. `world` is B's world size."""
    plain = []
    for row_map in row_maps:
        axes = range(1 if row_map.is_whole else min(ndim, 2))
        plain += [Alignment(row_map, axis) for axis in axes]
    yield from plain
    counts = [count for count in range(2, world + 1) if world % count == 0]
    for alignment in plain:
        for axis in reversed(range(ndim)):
            if len(alignment.row_map.passes[0].siblings) > 1:
                yield alignment._replace(join=axis)
            for count in counts:
                yield from (alignment._replace(cut=(axis, index, count)) for index in range(count))
        if ndim == 4:
            yield from (alignment._replace(order=order) for order in _CHANNEL_ORDERS)


def _has_rows(shape: Shape, count: int) -> bool:
    """True if the first axis is a multiple of the rows, as flattened tokens are, or the first two are the rows."""
    return bool(shape) and (shape[0] % count == 0 or math.prod(shape[:2]) == count)


def _is_reshape(a: Shape, b: Shape) -> bool:
    """True if the shapes are equal, or one only merges axes of the other."""
    ends_a, ends_b = ({math.prod(shape[:axis]) for axis in range(len(shape) + 1)} for shape in (a, b))
    return math.prod(a) == math.prod(b) and (ends_a <= ends_b or ends_b <= ends_a)
