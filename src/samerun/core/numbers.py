"""How the bits of each element type become numbers."""

import functools
import math
from typing import TYPE_CHECKING, Any

from samerun.core.dtypes import FLOAT8, DType, epsilon
from samerun.core.lazy_numpy import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any

_EXPONENT_BIASES = {"float16": 15, "bfloat16": 127, "float32": 127, "float64": 1023}


def numbers(dtype: DType, items: Array) -> Array:
    """The exact values of `items`, in a type that NumPy can compute with. Opaque items stay as they are."""
    items = items.view(dtype.numpy)
    if dtype.name == "bfloat16":
        return np.asarray(items.astype("u4") << np.uint32(16)).view("f4")
    if dtype.name in FLOAT8:
        return np.asarray(_float8_table(dtype.name)[items])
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
        largest = max(filter(math.isfinite, _float8_values(dtype.name)))
        return 2.0 ** (1 - FLOAT8[dtype.name][2]), largest
    bias = _EXPONENT_BIASES[dtype.name]
    return 2.0 ** (1 - bias), (2 - epsilon(dtype)) * 2.0**bias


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
def _float8_table(name: str) -> Array:
    return np.array(_float8_values(name), "f4")


def _float8_values(name: str) -> list[float]:
    """The value of each of the 256 codes."""
    exponent_bits, mantissa_bits, bias = FLOAT8[name]
    if name == "float8_e8m0fnu":
        return [2.0 ** (code - bias) for code in range(255)] + [math.nan]
    mantissas, positive = 1 << mantissa_bits, []
    for exponent in range(1 << exponent_bits):
        for mantissa in range(mantissas):
            positive.append(math.ldexp(mantissa / mantissas + (exponent > 0), max(exponent, 1) - bias))
    if name.endswith("fn"):
        positive[-1] = math.nan
    elif not name.endswith("fnuz"):
        positive[-mantissas:] = [math.inf] + [math.nan] * (mantissas - 1)
    negative = [-value for value in positive]
    if name.endswith("fnuz"):
        negative[0] = math.nan
    return positive + negative
