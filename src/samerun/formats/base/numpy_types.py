"""NumPy's dtypes and array layouts, for the formats that borrow them."""

import re
import sys

from samerun.core.boxes import Shape, c_strides
from samerun.core.dtypes import DTYPES, DType, opaque
from samerun.core.errors import UnsupportedError
from samerun.formats.base.blobs import Blob, byteswap, transformed
from samerun.formats.base.nodes import Array

_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_TYPESTR = re.compile(r"([<>|=]?)([a-zA-Z])([0-9]{1,9})(\[\w+\])?")
# The types of ml_dtypes that PyTorch has no name for. Each takes one byte.
_SMALL = re.compile(r"u?int[124]|float[468]_e[0-9]m[0-9]\w*")


def named_dtype(name: str) -> DType:
    """From a name such as `bfloat16` or `int4`."""
    if name in DTYPES:
        return DTYPES[name]
    if _SMALL.fullmatch(name):
        return opaque(name, 1)
    raise UnsupportedError(f"unknown dtype {name[:80]}")


def typestr_dtype(typestr: str) -> tuple[DType, bool]:
    """From a code such as `<f4`, or a name: the type, and whether its bytes need swapping."""
    match = _TYPESTR.fullmatch(typestr)
    if not match:
        return named_dtype(typestr), False
    order, kind, size = match[1], match[2], int(match[3])
    big = order == ">" or (order == "=" and sys.byteorder == "big")
    name = "bool" if (kind, size) == ("b", 1) else f"{_KINDS.get(kind)}{8 * size}"
    if name in DTYPES:
        return DTYPES[name], big and size > 1
    if kind == "O" or not size:
        raise UnsupportedError(f"arrays of dtype {typestr} hold no bytes of their own")
    name = (">" if big else "") + typestr.lstrip("<>|=")
    return opaque(name, 4 * size if kind == "U" else size), False


def fortran_strides(shape: Shape) -> Shape:
    return c_strides(shape[::-1])[::-1]


def dense_array(blob: Blob, dtype: DType, shape: Shape, *, offset: int = 0, fortran: bool, swap: bool) -> Array:
    piece = blob.piece(shape, dtype.itemsize, offset, fortran_strides(shape) if fortran else None)
    return Array(dtype, shape, [transformed(piece, byteswap(swap))])
