"""A tensor on the host, how far two lie apart, and how far rounding may take them."""

import math
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]

DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
"""Those of the tensors that are watched."""
FLOAT32_EPSILON = 2.0**-23
# Programs in float64 often take a softmax or a table in float32.
_EPSILONS = {"float64": FLOAT32_EPSILON, "float32": FLOAT32_EPSILON, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_FEWEST_ROUNDINGS = 32
CHUNK = 1 << 13  # BLAS starts threads for longer sums, which then contend with the program's
_PICTURE_CELLS = 48
_MASKED = -9000
"""Masks put -10000 or less in place of a score, which bfloat16 rounds up a little."""
_LARGEST_SCORE = 1000


class HostTensor(NamedTuple):
    """A tensor's numbers, and the type that it has in the program. For bfloat16, `array` is float32."""

    array: Array
    dtype: str
    differentiable: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype in _EPSILONS


def epsilon_of(dtype: str) -> float:
    """The gap between 1 and the next number, or 0 for a type that does not round."""
    return _EPSILONS.get(dtype, 0.0)


def terms_of(shape: Shape) -> int:
    """About the longest sum that a tensor of this shape takes part in: along its last axis, or across the others."""
    return max(shape[-1], math.prod(shape[:-1])) if shape else 1


def rounding_limit(epsilon: float, terms: int) -> float:
    """The relative L2 distance that rounding allows a well-conditioned piece of code.

    Sums are taken in float32, where errors grow with the root of their length. A narrower type adds its own rounding.
    """
    summing = FLOAT32_EPSILON * max(_FEWEST_ROUNDINGS, math.sqrt(terms))
    return summing + (2 * epsilon if epsilon > FLOAT32_EPSILON else 0)


class Distance(NamedTuple):
    """Sums over the elements, where `d` is the actual value less the expected `a`."""

    dd: float
    da: float
    aa: float

    @property
    def gap(self) -> float:
        return math.sqrt(self.dd)

    @property
    def norm(self) -> float:
        return math.sqrt(self.aa)

    @property
    def relative(self) -> float:
        """1 for anything but zeros in place of zeros, and infinite where just one side is not finite."""
        if not math.isfinite(self.dd):
            return math.inf
        return self.gap / self.norm if self.aa else float(self.dd > 0)

    @property
    def factor(self) -> float:
        """The multiple of the expected value that comes closest."""
        return 1 + self.da / self.aa if self.aa and math.isfinite(self.dd) else 1.0

    @property
    def beyond_factor(self) -> float:
        """The relative distance that remains from that multiple."""
        if not self.aa or not self.factor or not math.isfinite(self.dd):
            return self.relative
        return math.sqrt(max(self.dd - self.da**2 / self.aa, 0) / self.aa) / abs(self.factor)


def distance(actual: Array, expected: Array) -> Distance:
    """Between arrays of one size. An infinity, a NaN or a masked score that both have in one place is left out."""
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    is_masked = _has_masked_scores(expected)
    sums = np.zeros(3)
    with np.errstate(all="ignore"):
        for start in range(0, actual.size, CHUNK):
            a = expected[start : start + CHUNK].astype("f8")
            b = actual[start : start + CHUNK]
            d = b - a
            if is_masked:
                d[(a <= _MASKED) & (b <= _MASKED)] = 0
                a[a <= _MASKED] = 0
            dd = d @ d
            if not math.isfinite(dd):
                shared = (a == b) | (np.isnan(a) & np.isnan(b))
                d[shared] = 0
                a[~np.isfinite(a)] = 0
                dd = d @ d
            sums += dd, d @ a, a @ a
    return Distance(*sums.tolist())


def _has_masked_scores(array: Array) -> bool:
    """True if many elements have about one value, far below the rest. A -1e9 would drown any difference in those."""
    if array.dtype.kind != "f" or not array.min(initial=0) <= _MASKED:
        return False
    masked, scores = array[array <= _MASKED], array[array > _MASKED]
    if not scores.size or np.abs(scores).max() > _LARGEST_SCORE:
        return False
    alike = np.count_nonzero(masked / 1.05 >= masked.max())  # a product would overflow at the type's lowest number
    return bool(alike > 1 + array.size // 256)


def whereabouts(actual: Array, expected: Array, limit: float) -> dict[str, Any]:
    """The index of the first element that is off by more than rounding, and a coarse picture of the difference.

    The picture has the last axis across and the others down. Each cell is the largest difference in it.
    """
    with np.errstate(all="ignore"):
        sizes = np.abs(np.subtract(actual, expected, dtype="f4"))
    sizes[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    if _has_masked_scores(expected):
        sizes[(actual <= _MASKED) & (expected <= _MASKED)] = 0
    sizes[~np.isfinite(sizes)] = np.finfo("f4").max
    typical = distance(expected, expected).norm / math.sqrt(expected.size)
    wrong = sizes >= min(4 * limit * typical, sizes.max())
    first = np.unravel_index(np.argmax(wrong & (sizes > 0)), sizes.shape)
    cells = sizes.reshape(-1, sizes.shape[-1])
    for axis in (0, 1):
        step = -(-cells.shape[axis] // _PICTURE_CELLS)
        cells = np.maximum.reduceat(cells, np.arange(0, cells.shape[axis], step), axis)
    return {"first": [int(index) for index in first], "picture": [_three_digits(row) for row in cells.tolist()]}


def _three_digits(numbers: list[float]) -> list[float]:
    return [float(f"{number:.3g}") for number in numbers]
