"""A float tensor read as float32."""

from typing import Any

import msgspec
import numpy as np

from samerun.core.boxes import flat_boxes
from samerun.core.dtypes import DTYPES, DType
from samerun.core.numbers import numbers
from samerun.core.pieces import Piece, Window, whole_piece
from samerun.core.reader import Reader
from samerun.core.source import Range, Source
from samerun.formats.base.nodes import Array
from samerun.storage.expanded import Derived


def as_float32(node: Any) -> Any:
    """Anything but a tensor of a narrower float type stays as it is."""
    if not isinstance(node, Array) or node.dtype.kind != "float" or node.dtype.itemsize >= 4:
        return node
    pieces = [
        msgspec.structs.replace(p, strides=None, transforms=(), encoding=_Widened(node.dtype, p)) for p in node.pieces
    ]
    return Array(DTYPES["float32"], node.shape, pieces)


class _Widened(msgspec.Struct, frozen=True):
    stored: DType
    piece: Piece

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        plain = whole_piece(piece.shape, 4, "", 0)
        return _WidenedStore(source, self, plain.length), plain


class _WidenedStore(Derived):
    def __init__(self, source: Source, widened: _Widened, size: int) -> None:
        super().__init__(source, Range(widened.piece.file, widened.piece.offset, widened.piece.length), size)
        self._reader, self._widened = Reader(source), widened

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        stored, piece, out = self._widened.stored, self._widened.piece, np.frombuffer(buffer, "f4")
        for box in flat_boxes(piece.shape, offset // 4, len(out)):
            items = self._reader.read(Window("", stored, box, [piece], False))
            out[: box.volume] = numbers(stored, items).reshape(-1)
            out = out[box.volume :]
