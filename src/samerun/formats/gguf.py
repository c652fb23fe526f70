"""GGUF. Quantized tensors are compared as their stored blocks."""

import math
import struct
from typing import Any

from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import DTYPES, opaque
from samerun.core.pieces import whole_piece
from samerun.formats.base import limits
from samerun.formats.base.cursor import Cursor
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Spelled
from samerun.formats.base.part import Part, natural_number, tensor_shape
from samerun.formats.base.tree import describe_tree

_PLAIN = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}
# The name, and a block's bytes and elements.
_BLOCKS = {
    2: ("q4_0", 18, 32), 3: ("q4_1", 20, 32), 6: ("q5_0", 22, 32), 7: ("q5_1", 24, 32), 8: ("q8_0", 34, 32),
    10: ("q2_k", 84, 256), 11: ("q3_k", 110, 256), 12: ("q4_k", 144, 256), 13: ("q5_k", 176, 256),
    14: ("q6_k", 210, 256), 15: ("q8_k", 292, 256), 16: ("iq2_xxs", 66, 256), 17: ("iq2_xs", 74, 256),
    18: ("iq3_xxs", 98, 256), 19: ("iq1_s", 50, 256), 20: ("iq4_nl", 18, 32), 21: ("iq3_s", 110, 256),
    22: ("iq2_s", 82, 256), 23: ("iq4_xs", 136, 256), 29: ("iq1_m", 56, 256), 34: ("tq1_0", 54, 256),
    35: ("tq2_0", 66, 256), 39: ("mxfp4", 17, 32), 40: ("nvfp4", 36, 64), 41: ("q1_0", 18, 128),
}  # fmt: skip
_DTYPES = {code: DTYPES[name] for code, name in _PLAIN.items()} | {code: opaque(*how) for code, how in _BLOCKS.items()}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_ENTERED_ARRAY = 1000  # A vocabulary is one value.
_BOOKKEEPING = ("general.alignment", "split.no", "split.count", "split.tensors.count")


def describe(file: File) -> Part:
    part, cursor = Part("gguf"), Cursor(file)
    cursor.skip(4)
    version = cursor.number("<I")
    if version not in (2, 3):
        raise file.unsupported("a big-endian GGUF file" if version % 65536 == 0 else f"GGUF version {version}")
    tensors, keys = cursor.number("<Q"), cursor.number("<Q")
    with file.parsing("the GGUF header"):
        values = [(_string(cursor), _value(cursor, cursor.number("<I"), 0)) for _ in range(keys)]
        records = [_record(cursor) for _ in range(tensors)]
        if len(dict(values)) < keys or len({record[0] for record in records}) < tensors:
            raise ValueError("it has a name twice")
        alignment = natural_number(dict(values).get("general.alignment", 32))
        end = start = -(-cursor.position // alignment) * alignment
        for name, shape, code, offset in records:
            if code not in _DTYPES:
                raise file.unsupported(f"{name} has the unknown GGML type {code}")
            tensor = Tensor((name,), _DTYPES[code], shape, [])
            if math.prod(tensor.grid) * tensor.dtype.block != math.prod(shape):
                raise ValueError(f"the rows of {name} are not whole blocks")
            tensor.pieces = [whole_piece(tensor.grid, tensor.dtype.itemsize, file.name, file.offset + start + offset)]
            part.tensors.append(tensor)
            end = max(end, start + offset + tensor.nbytes)
        for key, value in values:
            if key not in _BOOKKEEPING:
                describe_tree(part, value, file.name, (key,))
    if records and end > file.size:
        part.flaws.append(file.cut_short(end))
    return part


def _string(cursor: Cursor) -> str:
    return cursor.take(cursor.number("<Q")).decode("utf-8", "surrogateescape")


def _value(cursor: Cursor, kind: int, depth: int) -> Any:
    if kind == _STRING:
        return _string(cursor)
    if kind in _NUMBERS:
        return cursor.number("<" + _NUMBERS[kind])
    if kind != _ARRAY:
        raise ValueError(f"a value has the unknown type {kind}")
    if depth > limits.NESTING:
        raise RecursionError
    kind, count = cursor.number("<I"), cursor.number("<Q")
    if kind in _NUMBERS:
        data = cursor.take(count * struct.calcsize(_NUMBERS[kind]))
        cursor.count(count)
        items = list(struct.unpack(f"<{count}{_NUMBERS[kind]}", data))
    else:
        items = [_value(cursor, kind, depth + 1) for _ in range(count)]
    return Spelled(items) if count > _LONGEST_ENTERED_ARRAY else items


def _record(cursor: Cursor) -> tuple[str, tuple[int, ...], int, int]:
    name, rank = _string(cursor), cursor.number("<I")
    if rank > limits.DIMENSIONS:
        raise ValueError(f"a tensor has {rank:,} dimensions")
    shape = tensor_shape(reversed([cursor.number("<Q") for _ in range(rank)]))
    return name, shape, cursor.number("<I"), natural_number(cursor.number("<Q"))
