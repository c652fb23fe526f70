"""An HDF5 dataset as pieces."""

import base64
import math
from typing import Any

import msgspec
import numpy as np

from samerun.core.boxes import Shape, c_strides
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.pieces import Piece, moved
from samerun.core.source import Range, Source
from samerun.formats.base.blobs import Blob, Wrapping, byteswap, transformed
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Array
from samerun.formats.base.numpy_types import dense_array, typestr_dtype
from samerun.formats.base.part import shape_of, tensor_shape
from samerun.storage.expanded import Held, bounded

_LARGEST_SHUFFLED_CHUNK = 256 << 20


def array_of(file: File, typestr: str, sizes: list[int], storage: dict[str, Any]) -> Array:
    """`storage` is as the lister gives it: the items themselves, their offset, or their chunks."""
    dtype, swap = typestr_dtype(typestr)
    shape = tensor_shape(sizes)
    if "held" in storage:
        return dense_array(
            Blob.holding(base64.b64decode(storage["held"]), file), dtype, shape, fortran=False, swap=swap
        )
    if "offset" in storage:
        return dense_array(Blob(file), dtype, shape, offset=storage["offset"], fortran=False, swap=swap)
    pieces = []
    for start, offset, length in storage["chunks"]:
        pieces.append(_chunk(file.slice(offset, length), shape_of(start), shape, dtype, storage, swap))
    return Array(dtype, shape, pieces)


def _chunk(data: File, start: Shape, shape: Shape, dtype: DType, storage: dict[str, Any], swap: bool) -> Piece:
    """The piece of one chunk. One at the dataset's edge is stored at full size."""
    full = tensor_shape(storage["chunk_shape"])
    size = math.prod(full) * dtype.itemsize
    used = shape_of(min(step, whole - at) for at, step, whole in zip(start, full, shape, strict=True))
    transforms = byteswap(swap)
    if storage["shuffled"]:
        if size > _LARGEST_SHUFFLED_CHUNK:
            raise UnsupportedError("a shuffled chunk is past the limit of 256 MiB")
        return Piece(start, used, *data.span, encoding=_Shuffled(full, swap))
    wrapping = Wrapping("zlib", size, math.prod(shape) * dtype.itemsize) if storage["deflated"] else None
    piece = Blob(data, wrapping).piece(used, dtype.itemsize, 0, c_strides(full))
    return moved(transformed(piece, transforms), start, shape)


class _Shuffled(msgspec.Struct, frozen=True):
    """Deflated, with the first bytes of all items before their second bytes, and so on."""

    full: Shape
    swap: bool

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        span = Range(piece.file, piece.offset, piece.length)
        size = math.prod(self.full) * dtype.itemsize
        data = b"".join(bounded(source, span, "zlib", size))
        if len(data) != size:
            reason = f"a chunk has {len(data):,} bytes and should have {size:,}"
            raise DamageError(reason, file=source.describe(span.file), offset=span.offset, length=span.length)
        items = np.frombuffer(data, "u1").reshape(dtype.itemsize, -1).T.tobytes()
        plain = Piece(piece.start, piece.shape, "", 0, size, c_strides(self.full))
        return Held(source, span, items), transformed(plain, byteswap(self.swap))
