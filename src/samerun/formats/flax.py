"""Flax's msgpack files. The msgpack library would load each array to get past it, so the few types are parsed here."""

import math
from typing import Any

from samerun.formats.base import limits
from samerun.formats.base.blobs import Blob
from samerun.formats.base.cursor import Cursor
from samerun.formats.base.files import File
from samerun.formats.base.flat import FlatBuffer
from samerun.formats.base.nodes import Array, Global, Object
from samerun.formats.base.numpy_types import named_dtype
from samerun.formats.base.part import Part, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.pickles.numpy import scalar_value

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# What follows, and the type of its length.
_SIZED = {
    0xC4: ("bytes", "B"), 0xC5: ("bytes", "H"), 0xC6: ("bytes", "I"),
    0xC7: ("extension", "B"), 0xC8: ("extension", "H"), 0xC9: ("extension", "I"),
    0xD9: ("text", "B"), 0xDA: ("text", "H"), 0xDB: ("text", "I"),
    0xDC: ("list", "H"), 0xDD: ("list", "I"),
    0xDE: ("map", "H"), 0xDF: ("map", "I"),
}  # fmt: skip
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3


def describe(file: File) -> Part:
    part, cursor = Part("flax msgpack"), Cursor(file)
    with file.parsing("the msgpack"):
        root = _node(cursor, 0)
        if cursor.position < file.size:
            raise ValueError(f"{file.size - cursor.position:,} bytes follow its end")
        describe_tree(part, root, file.name)
    return part


def _head(cursor: Cursor) -> tuple[str, Any]:
    """What comes next, and its length or value."""
    [code] = cursor.take(1)
    if code < 0x80:
        return "plain", code
    if code >= 0xE0:
        return "plain", code - 256
    if code < 0x90:
        return "map", code & 15
    if code < 0xA0:
        return "list", code & 15
    if code < 0xC0:
        return "text", code & 31
    if code in _CONSTANTS:
        return "plain", _CONSTANTS[code]
    if code in _NUMBERS:
        return "plain", cursor.number(">" + _NUMBERS[code])
    if 0xD4 <= code <= 0xD8:
        return "extension", 1 << (code - 0xD4)
    if code not in _SIZED:
        raise ValueError(f"it has the unknown type {code:#x}")
    return _SIZED[code][0], cursor.number(">" + _SIZED[code][1])


def _node(cursor: Cursor, depth: int) -> Any:
    if depth > limits.NESTING:
        raise RecursionError
    kind, size = _head(cursor)
    if kind == "map":
        entries = {_node(cursor, depth + 1): _node(cursor, depth + 1) for _ in range(size)}
        return _joined(entries) if "__msgpack_chunked_array__" in entries else entries
    if kind == "list":
        return [_node(cursor, depth + 1) for _ in range(size)]
    if kind == "extension":
        return _extension(cursor, size, depth)
    if kind == "text":
        return cursor.take(size).decode()
    return cursor.take(size) if kind == "bytes" else size


def _extension(cursor: Cursor, size: int, depth: int) -> Any:
    [code] = cursor.take(1)
    end = cursor.position + size
    cursor.file.slice(cursor.position, size)
    if code == _COMPLEX:
        node: Any = Object(Global("builtins.complex"), tuple(_node(cursor, depth + 1)), called=True)
    elif code not in (_ARRAY, _SCALAR):
        node = Object(Global("msgpack.ExtType"), (code, cursor.take(size)), called=True)
    else:
        if _head(cursor) != ("list", 3):
            raise ValueError("an array is not a shape, a dtype and bytes")
        shape, name = tensor_shape(_node(cursor, depth + 1)), _node(cursor, depth + 1)
        dtype = named_dtype(name.decode() if isinstance(name, bytes) else name)
        length = math.prod(shape) * dtype.itemsize
        if _head(cursor)[1] != length:
            raise ValueError("an array's size disagrees with its shape")
        if code == _SCALAR:
            node = scalar_value(dtype, cursor.take(length))
        else:
            node = Array(dtype, shape, [Blob(cursor.skip(length)).piece(shape, dtype.itemsize)])
    if cursor.position != end:
        raise ValueError("an extension's size disagrees with its contents")
    return node


def _listed(numbered: dict[str, Any]) -> list[Any]:
    return [numbered[str(i)] for i in range(len(numbered))]


def _joined(entries: dict[Any, Any]) -> Array:
    """The array of these flat chunks, as which one of over 1 GiB is stored."""
    shape, chunks = _listed(entries["shape"]), _listed(entries["chunks"])
    run, whole = FlatBuffer(chunks), tensor_shape(shape)
    if run.size != math.prod(whole):
        raise ValueError("an array's chunks disagree with its shape")
    return Array(run.dtype, whole, list(run.pieces(0, run.size, whole)))
