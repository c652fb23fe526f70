"""Element types, by PyTorch's names, and how their bits become numbers."""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun.core.errors import UnsupportedError

Array = NDArray[Any]


class DType(NamedTuple):
    """An item is `itemsize` little-endian bytes. It holds `block` elements, which is 1 except in GGUF's block types."""

    name: str
    itemsize: int
    kind: Literal["float", "complex", "int", "opaque"]
    numpy: str
    """The NumPy type that holds an item: its own where NumPy has one, else just its bits."""
    block: int = 1

    @property
    def bits(self) -> str:
        """A NumPy type under which equal means bit for bit."""
        return f"u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"V{self.itemsize}"


def opaque(name: str, itemsize: int, block: int = 1) -> DType:
    """A type whose items are only ever compared as bytes."""
    return DType(name, itemsize, "opaque", f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}", block)


# Exponent bits, mantissa bits and bias.
_FLOAT8 = {
    "float8_e4m3fn": (4, 3, 7),
    "float8_e4m3fnuz": (4, 3, 8),
    "float8_e5m2": (5, 2, 15),
    "float8_e5m2fnuz": (5, 2, 16),
    "float8_e8m0fnu": (8, 0, 127),
}
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7} | {n: f[1] for n, f in _FLOAT8.items()}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

DTYPES = {
    dtype.name: dtype
    for dtype in [
        *(DType(f"float{8 * size}", size, "float", f"f{size}") for size in (2, 4, 8)),
        *(DType(f"int{8 * size}", size, "int", f"i{size}") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", size, "int", f"u{size}") for size in (1, 2, 4, 8)),
        *(DType(name, 1, "float", "u1") for name in _FLOAT8),
        DType("bfloat16", 2, "float", "u2"),
        DType("bool", 1, "int", "?"),
        DType("complex32", 4, "complex", "u4"),
        DType("complex64", 8, "complex", "c8"),
        DType("complex128", 16, "complex", "c16"),
        DType("qint8", 1, "int", "i1"),
        DType("quint8", 1, "int", "u1"),
        DType("qint32", 4, "int", "i4"),
        *(opaque(name, 1) for name in ("float4_e2m1fn_x2", "quint4x2", "quint2x4", "bits8", "bits1x8", "bits2x4")),
        opaque("bits4x2", 1),
        opaque("bits16", 2),
    ]
}


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise UnsupportedError(f"unknown dtype {name}")
    return DTYPES[name]


def real_part(dtype: DType) -> DType:
    return DTYPES[_COMPLEX_PARTS[dtype.name]] if dtype.kind == "complex" else dtype


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next number of a float or complex type."""
    return 2.0 ** -_MANTISSA_BITS[real_part(dtype).name]


def numbers(dtype: DType, items: Array) -> Array:
    """The exact values of `items`, in a type that NumPy can compute with. Opaque items stay as they are."""
    items = items.view(dtype.numpy)
    if dtype.name == "bfloat16":
        return np.asarray(items.astype("u4") << np.uint32(16)).view("f4")
    if dtype.name in _FLOAT8:
        return np.asarray(_float8_values(dtype.name)[items])
    if dtype.name == "complex32":
        return np.ascontiguousarray(items).reshape(-1).view("f2").astype("f4").view("c8").reshape(items.shape)
    if dtype.name == "bool":
        return items.view("u1")
    return items


def widened(dtype: DType, items: Array) -> Array:
    """The values of `items` as float64 or complex128."""
    with np.errstate(invalid="ignore"):
        return numbers(dtype, items).astype("c16" if dtype.kind == "complex" else "f8")


@functools.cache
def float_limits(dtype: DType) -> tuple[float, float]:
    """The smallest normal number of a float type, and its largest finite one."""
    if dtype.name in _FLOAT8:
        values = _float8_values(dtype.name)
        return 2.0 ** (1 - _FLOAT8[dtype.name][2]), float(values[np.isfinite(values)].max())
    if dtype.name == "bfloat16":
        return 2.0**-126, (2 - epsilon(dtype)) * 2.0**127
    return float(np.finfo(dtype.numpy).smallest_normal), float(np.finfo(dtype.numpy).max)


def rounded(values: Array, dtype: DType) -> Array:
    """Float64 `values` rounded to the precision of a float type, ties to even. They may lie past its largest."""
    with np.errstate(all="ignore"):
        gap = np.maximum(np.ldexp(0.5, np.frexp(values)[1]), float_limits(dtype)[0]) * epsilon(dtype)
        return np.asarray(np.rint(values / gap) * gap)


@functools.cache
def _float8_values(name: str) -> Array:
    exponent_bits, mantissa_bits, bias = _FLOAT8[name]
    codes = np.arange(256)
    if name == "float8_e8m0fnu":
        return np.asarray(np.where(codes == 255, np.nan, np.ldexp(1.0, codes - bias)), "f4")
    exponent = (codes & 127) >> mantissa_bits
    fraction = (codes % (1 << mantissa_bits)) / (1 << mantissa_bits)
    values = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - bias)
    if name.endswith("fnuz"):
        values[128] = np.nan
    elif name.endswith("fn"):
        values[(codes & 127) == 127] = np.nan
    else:
        top = exponent == (1 << exponent_bits) - 1
        values[top] = np.where(fraction[top] == 0, np.inf, np.nan)
    return np.asarray(np.where(codes >= 128, -values, values), "f4")
