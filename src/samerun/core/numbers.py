"""How the bits of each element type become numbers."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samerun.core.dtypes import FLOAT8, DType, epsilon

Array = NDArray[Any]


def numbers(dtype: DType, items: Array) -> Array:
    """The exact values of `items`, in a type that NumPy can compute with. Opaque items stay as they are."""
    items = items.view(dtype.numpy)
    if dtype.name == "bfloat16":
        return np.asarray(items.astype("u4") << np.uint32(16)).view("f4")
    if dtype.name in FLOAT8:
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
    if dtype.name in FLOAT8:
        values = _float8_values(dtype.name)
        return 2.0 ** (1 - FLOAT8[dtype.name][2]), float(values[np.isfinite(values)].max())
    if dtype.name == "bfloat16":
        return 2.0**-126, (2 - epsilon(dtype)) * 2.0**127
    return float(np.finfo(dtype.numpy).smallest_normal), float(np.finfo(dtype.numpy).max)


def rounded(values: Array, dtype: DType) -> Array:
    """Float64 `values` rounded to the precision of a float type, ties to even. They may lie past its largest."""
    with np.errstate(all="ignore"):
        gap = np.maximum(np.ldexp(0.5, np.frexp(values)[1]), float_limits(dtype)[0]) * epsilon(dtype)
        return np.asarray(np.rint(values / gap) * gap)


def cast(values: Array, dtype: DType | None) -> Array:
    """The values rounded to a float type, to nearest and ties to even, in a type that NumPy computes with."""
    if dtype is None or dtype.name == "float64":
        return values
    if dtype.name == "float32":
        return values.astype("f4", copy=False)
    if dtype.name == "bfloat16":
        bits = values.astype("f4", copy=False).view("u4")
        return np.asarray((bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> 16 << 16).view("f4")
    if dtype.name == "float16":
        return values.astype("f4", copy=False).astype("f2").astype("f4")
    return rounded(values.astype("f8"), dtype)


@functools.cache
def _float8_values(name: str) -> Array:
    exponent_bits, mantissa_bits, bias = FLOAT8[name]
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
