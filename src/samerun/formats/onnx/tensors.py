"""ONNX's TensorProto: a dtype, a shape, and items that lie in one of its fields or in another file."""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from samerun.core.dtypes import DTYPES, DType, opaque
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.numbers import Array as Items
from samerun.core.pieces import Piece, whole_piece
from samerun.core.source import Range, Source
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Array
from samerun.formats.base.part import natural_number, tensor_shape
from samerun.formats.onnx.wire import Fields, Wire, as_span
from samerun.storage.expanded import Held

NAME = 8
_DIMS, _DATA_TYPE, _SEGMENT, _STRINGS, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 6, 9, 13, 14
_FLOAT_FIELDS = (4, 10)
_VARINT_FIELDS = (5, 7, 11)
_STRING_TYPE = 8
_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16", 17: "float8_e4m3fn",
    18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 24: "float8_e8m0fnu",
}  # fmt: skip
# The name, and how many elements share a byte.
_PACKED_TYPES = {21: ("uint4", 2), 22: ("int4", 2), 23: ("float4_e2m1fn", 2), 25: ("uint2", 4), 26: ("int2", 4)}
_VARINT_BYTES_AT_ONCE = 1 << 20

Beside = Callable[[str], File]
"""Gives a file of external data, by its path from the model's folder."""


def tensor_of(wire: Wire, fields: Fields, beside: Beside) -> Array | list[str]:
    """A tensor of strings is a list. One of packed types is its flat bytes, with its `shape` as an attribute."""
    code = wire.integer(fields, _DATA_TYPE)
    shape = tensor_shape(wire.integers(fields, _DIMS))
    if code == _STRING_TYPE:
        return wire.texts(fields, _STRINGS)
    if _SEGMENT in fields:
        raise UnsupportedError("an ONNX tensor in segments")
    if code in _TYPES:
        array = Array(DTYPES[_TYPES[code]], shape, [])
    elif code in _PACKED_TYPES:
        name, per_byte = _PACKED_TYPES[code]
        size = -(-math.prod(shape) // per_byte)
        array = Array(opaque(f"{name}_x{per_byte}", 1), (size,), [], {"shape": list(shape)})
    else:
        raise UnsupportedError(f"a tensor has the unknown ONNX type {code}")
    array.pieces = [_piece(wire, fields, array, beside)]
    return array


def _piece(wire: Wire, fields: Fields, array: Array, beside: Beside) -> Piece:
    count = math.prod(array.shape)
    size = count * array.dtype.itemsize
    number = next((number for number in (_RAW, *_FLOAT_FIELDS, *_VARINT_FIELDS) if number in fields), None)
    if wire.integer(fields, _LOCATION):
        data = _external(wire, fields, size, beside)
    elif number is None:
        data = wire.file.slice(0, 0)
    elif len(fields[number]) > 1:
        raise UnsupportedError("an ONNX tensor whose items are not packed into one field")
    else:
        start, end = as_span(fields[number][0])
        data = wire.file.slice(start, end - start)
        if number in _VARINT_FIELDS and count <= data.size <= 10 * count:
            return Piece((0,) * len(array.shape), array.shape, *data.span, encoding=_Varints())
    if data.size != size:
        raise ValueError(f"{wire.text(fields, NAME) or 'a tensor'} has {data.size:,} bytes and should have {size:,}")
    return whole_piece(array.shape, array.dtype.itemsize, data.name, data.offset)


def _external(wire: Wire, fields: Fields, size: int, beside: Beside) -> File:
    entries = {wire.text(entry, 1): wire.text(entry, 2) for entry in wire.messages(fields, _EXTERNAL)}
    offset = natural_number(int(entries.get("offset", 0)))
    length = natural_number(int(entries.get("length", size)))
    return beside(entries["location"]).slice(offset, length)


class _Varints(msgspec.Struct, frozen=True):
    """Each item's bits are the low bits of one varint."""

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        span = Range(piece.file, piece.offset, piece.length)
        parts = []
        rest = b""
        for start in range(0, span.length, _VARINT_BYTES_AT_ONCE):
            length = min(_VARINT_BYTES_AT_ONCE, span.length - start)
            values, rest = _whole_varints(rest + source.read(span.file, span.offset + start, length))
            parts.append(values.astype(f"u{min(dtype.itemsize, 8)}").tobytes())
        data = b"".join(parts)
        plain = whole_piece(piece.shape, dtype.itemsize, "", 0)
        if rest or len(data) != plain.length:
            reason = "a tensor's numbers do not fit its shape"
            raise DamageError(reason, file=source.describe(span.file), offset=span.offset, length=span.length)
        return Held(source, span, data), msgspec.structs.replace(plain, start=piece.start)


def _whole_varints(data: bytes) -> tuple[Items, bytes]:
    """The varints that end within the data, and the bytes after the last of them."""
    octets = np.frombuffer(data, "u1")
    ends = np.flatnonzero(octets < 0x80) + 1
    if not len(ends):
        return np.empty(0, "u8"), data[-10:]
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    places = np.arange(ends[-1]) - np.repeat(starts, lengths)
    shifted = (octets[: ends[-1]] & 0x7F).astype("u8") << (7 * places).astype("u8")
    return np.add.reduceat(shifted, starts), data[ends[-1] :]
