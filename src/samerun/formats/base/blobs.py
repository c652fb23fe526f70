"""Bytes that hold a tensor's items, as they are or wrapped, and the pieces that point into them."""

from typing import NamedTuple

import msgspec

from samerun.core.boxes import Shape, c_strides
from samerun.core.dtypes import DType
from samerun.core.pieces import Piece, whole_piece
from samerun.core.source import Range, Source
from samerun.formats.base.files import File
from samerun.storage import Store


class Wrapping(msgspec.Struct, frozen=True):
    """How to get bytes out of a range: take `held`, which was parsed from it, and expand that or the range itself."""

    codec: str = ""
    most: int | None = None
    room: int = 0
    held: bytes = b""

    def open(self, source: Source, span: Range) -> Store:
        from samerun.storage.expanded import Held, expanded

        if self.held or not self.codec:
            store = Held(source, span, self.held)
            store.token += f"#{hash(self.held)}"  # Several are parsed from one range.
            if not self.codec:
                return store
            source, span = store, Range("", 0, len(self.held))
        return expanded(source, span, self.codec, self.most, room=self.room)

    def around(self, inner: Piece, span: Range) -> Piece:
        return Piece(inner.start, inner.shape, *span, encoding=_Inside(self, inner))


class _Inside(msgspec.Struct, frozen=True):
    wrapping: Wrapping
    inner: Piece

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        store = self.wrapping.open(source, Range(piece.file, piece.offset, piece.length))
        # A layout may have moved the piece to its place in a larger tensor.
        inner = msgspec.structs.replace(self.inner, start=piece.start)
        return inner.encoding.open(store, inner, dtype) if inner.encoding else (store, inner)


class Blob(NamedTuple):
    file: File
    wrapping: Wrapping | None = None
    skip: int = 0
    """With a wrapping: how many of the unwrapped bytes come before the tensor's."""

    @classmethod
    def holding(cls, data: bytes, file: File) -> "Blob":
        """Bytes that were parsed from somewhere in `file`."""
        return cls(file.slice(0, 0), Wrapping(held=data))

    @property
    def size(self) -> int | None:
        """None when only expanding tells."""
        if self.wrapping is None:
            return self.file.size
        return None if self.wrapping.codec else len(self.wrapping.held)

    def open(self) -> File:
        if self.wrapping is None:
            return self.file
        return File.whole(self.wrapping.open(self.file.store, self.file.span), "")

    def piece(self, shape: Shape, itemsize: int, offset: int = 0, strides: Shape | None = None) -> Piece:
        """All of a tensor whose first item is `offset` bytes in."""
        offset += self.skip
        strides = None if strides == c_strides(shape) else strides
        if self.wrapping is None:
            piece = whole_piece(shape, itemsize, self.file.name, self.file.offset + offset, strides)
        else:
            piece = whole_piece(shape, itemsize, "", offset, strides)
        if not all(shape):
            return Piece(piece.start, shape, self.file.name, self.file.offset, 0)
        size = self.size if self.size is not None or self.wrapping is None else self.wrapping.most
        if size is not None and offset + piece.length > size:
            raise ValueError(f"a tensor of shape {list(shape)} reaches past the {size:,} bytes that hold it")
        return piece if self.wrapping is None else self.wrapping.around(piece, self.file.span)


def byteswap(wanted: bool) -> tuple[str, ...]:
    """The transforms for items that are stored big-endian, or none."""
    return ("byteswap",) if wanted else ()


def transformed(piece: Piece, transforms: tuple[str, ...]) -> Piece:
    """The piece, with more to do to its items after they are read."""
    if not transforms:
        return piece
    if isinstance(piece.encoding, _Inside):
        inner = transformed(piece.encoding.inner, transforms)
        return msgspec.structs.replace(piece, encoding=_Inside(piece.encoding.wrapping, inner))
    return msgspec.structs.replace(piece, transforms=piece.transforms + transforms)
