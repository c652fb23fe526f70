"""Where a tensor's bytes lie."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import msgspec

from samerun.core.boxes import Box, Shape, c_strides, slab_shape, tiles
from samerun.core.dtypes import DType
from samerun.core.numbers import Array
from samerun.core.source import Range, Source


class Encoding(Protocol):
    """How to get at items that do not lie in their file as they are: zipped, compressed, sparse, inside a pickle.

    An encoding is picklable and hashable.
    """

    def open(self, source: Source, piece: "Piece", dtype: DType) -> "tuple[Source, Piece]":
        """The same box as a piece with no encoding, and the source to read it from.

        When that is `source` itself, the answer is remembered. Otherwise this is called once per work unit, and the
        result is kept for that unit, so anything large or slow belongs in a bounded cache keyed by `source.token`.
        """


@runtime_checkable
class FramedEncoding(Encoding, Protocol):
    """An encoding that leaves the items as they are, inside a frame that is alike for pieces of one shape."""

    def open_rows(self, rows: Array, shape: Shape, dtype: DType) -> tuple[int, Shape | None, Array] | None:
        """Each row is the bytes of a piece. Gives the items' offset and strides, and the rows for which they hold.

        The other rows, and with None all of them, are opened one by one.
        """


class Piece(msgspec.Struct, frozen=True, gc=False):
    """A box of a tensor, stored in the bytes `[offset, offset + length)` of a file.

    Without an encoding, the box's first item is at `offset`, and `length` reaches to the end of its last.
    """

    start: Shape
    shape: Shape
    file: str
    offset: int
    length: int
    strides: Shape | None = None
    """In items, and never negative. None is C order."""
    encoding: Encoding | None = None
    transforms: tuple[Literal["byteswap", "conj", "neg"], ...] = ()
    """What to do to the stored items, in order, to get their values."""

    def span(self, box: Box, itemsize: int) -> Range:
        """The smallest range that holds a box within this unencoded piece."""
        strides = self.strides or c_strides(self.shape)
        first = sum((b - p) * stride for b, p, stride in zip(box.start, self.start, strides, strict=True))
        return Range(self.file, self.offset + first * itemsize, extent(box.shape, strides) * itemsize)

    def is_contiguous(self, box: Box) -> bool:
        """Whether a box within this unencoded piece lies in C order with no holes."""
        axes = zip(box.shape, self.strides or c_strides(self.shape), c_strides(box.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)


class Window(NamedTuple):
    """A box of a tensor and the pieces that touch it: all that is needed to read it, anywhere."""

    key: str
    dtype: DType
    box: Box
    pieces: Sequence[Piece]
    replicated: bool
    """Whether some pieces overlap, so that their copies must be compared."""

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.dtype.itemsize

    def slabs(self, items: int) -> "Iterator[Window]":
        """Windows of at most `items` items that, one after another, are this one in C order."""
        return self.tiles(slab_shape(self.box.shape, items))

    def tiles(self, tile: Shape) -> "Iterator[Window]":
        if tile == self.box.shape:
            yield self
            return
        for box, pieces in tiles(self.box, tile, self.pieces):
            yield Window(self.key, self.dtype, box, pieces, self.replicated)


def extent(shape: Shape, strides: Shape) -> int:
    """How many items lie between a strided array's first and last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def moved(piece: Piece, start: Shape, shape: Shape) -> Piece:
    """A piece as the box at `start` of a tensor of this shape."""
    if any(first + size > whole for first, size, whole in zip(start, piece.shape, shape, strict=True)):
        raise ValueError("a shard lies outside its tensor")
    return msgspec.structs.replace(piece, start=start)


def whole_piece(shape: Shape, itemsize: int, file: str, offset: int, strides: Shape | None = None) -> Piece:
    """The one piece of a tensor that is not sharded."""
    items = math.prod(shape) if strides is None else extent(shape, strides)
    return Piece((0,) * len(shape), shape, file, offset, items * itemsize, strides)
