"""Tensors that were flattened, joined and cut between ranks, as pieces of the whole ones."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import msgspec

from samerun.core.boxes import Box, Shape, flat_boxes
from samerun.core.dtypes import DType
from samerun.core.errors import UnsupportedError
from samerun.core.pieces import Piece
from samerun.core.source import Source
from samerun.formats.base.nodes import Array


class FlatBuffer:
    """The items of several arrays, one array after another."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.dtype = arrays[0].dtype
        if any(array.dtype != self.dtype for array in arrays):
            raise ValueError("the parts of a flat buffer differ in dtype")
        self._arrays = arrays
        self._starts = [0, *itertools.accumulate(math.prod(array.shape) for array in arrays)]
        self.size = self._starts[-1]

    def index_at(self, position: int) -> int:
        """Which array holds this item."""
        return min(bisect_right(self._starts, position), len(self._arrays)) - 1

    def pieces(self, position: int, count: int, shape: Shape, first: int = 0) -> Iterator[Piece]:
        """`count` items from `position` on, as a tensor's items from C-order position `first` on."""
        if count > 0 and (min(position, first) < 0 or position + count > self.size or first + count > math.prod(shape)):
            raise ValueError("a parameter does not fit its flat buffer")
        while count > 0:
            index = self.index_at(position)
            taken = min(count, self._starts[index + 1] - position)
            [piece] = self._arrays[index].pieces
            yield from cut(piece, self.dtype, position - self._starts[index], taken, shape, first)
            position, first, count = position + taken, first + taken, count - taken


def cut(piece: Piece, dtype: DType, skip: int, count: int, shape: Shape, first: int) -> Iterator[Piece]:
    """`count` of a piece's items from `skip` on, as the items from position `first` on of a tensor of this shape."""
    for box in flat_boxes(shape, first, count):
        if piece.encoding is None:
            yield _plain_cut(piece, dtype, skip, box)
        else:
            yield Piece(box.start, box.shape, piece.file, piece.offset, piece.length, None, _Cut(piece, skip))
        skip += box.volume


class _Cut(msgspec.Struct, frozen=True):
    whole: Piece
    skip: int

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        assert self.whole.encoding
        source, plain = self.whole.encoding.open(source, self.whole, dtype)
        return source, _plain_cut(plain, dtype, self.skip, Box(piece.start, piece.shape))


def _plain_cut(piece: Piece, dtype: DType, skip: int, box: Box) -> Piece:
    if piece.strides and not piece.is_contiguous(Box(piece.start, piece.shape)):
        raise UnsupportedError("a flat buffer is not contiguous")
    offset, length = piece.offset + skip * dtype.itemsize, box.volume * dtype.itemsize
    return Piece(box.start, box.shape, piece.file, offset, length, None, None, piece.transforms)
