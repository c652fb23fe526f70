"""Comparing two flat arrays of raw items: in C for floats of up to 32 bits, else in NumPy.

Each `by_row` method takes two C-order matrices, and answers for every pair of rows in one call.
"""

import itertools

import msgspec
import numpy as np
from msgspec.structs import replace

from samerun import kernels
from samerun.core.dtypes import DType, epsilon
from samerun.core.numbers import Array, float_limits, numbers, rounded, widened

_C_KINDS = {"float32": 0, "bfloat16": 1, "float16": 2}
_TWIN_ITEMS = 1 << 15  # bounds the float64 temporaries, and keeps them in cache


class Differences(msgspec.Struct, frozen=True, gc=False):
    """Sums run over the positions where both sides are finite. `d` is `|a - b|`."""

    mismatched: int = 0
    first: int = -1
    """The position of the first mismatch."""
    nonfinite_a: int = 0
    """Mismatches at which `a` is NaN or infinite."""
    nonfinite_b: int = 0
    nans: int = 0
    """Mismatches at which either side is NaN."""
    max_abs: float = 0.0
    excess: float = 0.0
    """The most by which `d` exceeds last-bit noise on `a`."""
    l1: float = 0.0
    dd: float = 0.0
    aa: float = 0.0
    bb: float = 0.0
    ab: float = 0.0
    bit_balance: int = 0
    """A checksum of `a` less that of `b`, blind to order: zero if they hold the same items."""

    def then(self, later: "Differences", offset: int) -> "Differences":
        """These and `later`, whose positions count from `offset`."""
        first = self.first
        if later.mismatched and (not self.mismatched or offset + later.first < first):
            first = offset + later.first
        return Differences(
            self.mismatched + later.mismatched,
            first,
            self.nonfinite_a + later.nonfinite_a,
            self.nonfinite_b + later.nonfinite_b,
            self.nans + later.nans,
            max(self.max_abs, later.max_abs),
            max(self.excess, later.excess),
            self.l1 + later.l1,
            self.dd + later.dd,
            self.aa + later.aa,
            self.bb + later.bb,
            self.ab + later.ab,
            (self.bit_balance + later.bit_balance) % 2**32,
        )


class Comparer:
    """Compares chunks of two types. Opaque types can only be compared with themselves.

    With no tolerance, a mismatch is any other bit pattern: -0.0 is not 0.0, and a NaN equals the same NaN.
    With one, it is `|a - b| > atol + rtol * |b|`, and all NaNs are equal. Integers take no tolerance.
    """

    def __init__(self, a: DType, b: DType, rtol: float = 0.0, atol: float = 0.0) -> None:
        self.a, self.b = a, b
        self.inexact = all(dtype.kind in ("float", "complex") for dtype in (a, b))
        self.rtol, self.atol = (rtol, atol) if self.inexact else (0.0, 0.0)
        self.bitwise = a == b and not (self.rtol or self.atol)
        self.epsilon = max(epsilon(a), epsilon(b)) if self.inexact else 0.0
        # In 16 bits or fewer, a few units in the last place are already a real change.
        self.noise = self.epsilon * (8 if self.epsilon < 1e-6 else 2)
        self._fits_c = all(dtype.kind == "float" and dtype.itemsize <= 4 for dtype in (a, b))

    def identical(self, a: Array, b: Array) -> bool:
        return self.identical_by_row(a[None], b[None])[0]

    def identical_by_row(self, a: Array, b: Array) -> list[bool]:
        if self.a != self.b:
            return [False] * len(a)
        return list(kernels.native.equal(a, b, len(a)) if kernels.native else (a == b).all(axis=1).tolist())

    def mismatches(self, a: Array, b: Array) -> Array:
        if self.bitwise:
            return np.asarray(a != b)
        x, y = widened(self.a, a), widened(self.b, b)
        with np.errstate(all="ignore"):
            if self.rtol or self.atol:
                close = (np.abs(x - y) <= self.atol + self.rtol * np.abs(y)) & np.isfinite(y) | (x == y)
            else:
                close = (x == y) & (np.signbit(x.real) == np.signbit(y.real))
        return np.asarray(~(close | np.isnan(x) & np.isnan(y)))

    def distances(self, a: Array, b: Array) -> Array:
        """`|a - b|` as float64."""
        if self.a == self.b and self.a.kind == "int":
            # Two 64-bit integers can differ and still be the same float.
            x, y = numbers(self.a, a), numbers(self.b, b)
            return np.asarray(np.maximum(x, y).astype("u8") - np.minimum(x, y).astype("u8"), "f8")
        with np.errstate(all="ignore"):
            return np.asarray(np.abs(widened(self.a, a) - widened(self.b, b)))

    def differences(self, a: Array, b: Array) -> Differences:
        return self.differences_by_row(a[None], b[None])[0]

    def differences_by_row(self, a: Array, b: Array) -> list[Differences]:
        if kernels.native and self._fits_c and (self.a.itemsize > 1 or not self.bitwise or not self._has_nan(a)):
            operands = (*_for_c(self.a, a), *_for_c(self.b, b), len(a))
            rows = kernels.native.differences(*operands, self.rtol, self.atol, self.noise)
            return list(itertools.starmap(Differences, rows))
        return list(map(self._differences_in_steps, a, b))

    def factors(self, a: Array, b: Array) -> tuple[float, float]:
        """The interval of all `s` for which `b` is `s * a`, to rounding. With none, its ends are reversed."""
        return self.factors_by_row(a[None], b[None])[0]

    def factors_by_row(self, a: Array, b: Array) -> list[tuple[float, float]]:
        if not {self.a.kind, self.b.kind} <= {"float", "int"}:
            return [(np.inf, -np.inf)] * len(a)
        relative = self.epsilon + 4 * (2.0**-23 if self._fits_c else 2.0**-52)
        absolute = 2.0**-24 if self.b.name == "float16" else 2.0**-126
        if kernels.native and self._fits_c:
            return list(kernels.native.factors(*_for_c(self.a, a), *_for_c(self.b, b), len(a), relative, absolute))
        return [self._factors(x, y, relative, absolute) for x, y in zip(a, b, strict=True)]

    def is_cast(self, a: Array, b: Array, side: int, via: DType) -> bool:
        """Whether one side, 0 for `a` or 1 for `b`, is the other rounded to `via`. An overflow may also saturate."""
        return self.is_cast_by_row(a[None], b[None], side, via)[0]

    def is_cast_by_row(self, a: Array, b: Array, side: int, via: DType) -> list[bool]:
        source, target = ((self.a, a), (self.b, b)) if side else ((self.b, b), (self.a, a))
        if kernels.native and self._fits_c:
            operands = (*_for_c(*source), *_for_c(*target), len(a))
            return list(kernels.native.is_rounded(*operands, epsilon(via), *float_limits(via)))
        rows = zip(source[1], target[1], strict=True)
        return [_is_rounded((source[0], x), (target[0], y), via) for x, y in rows]

    def _factors(self, a: Array, b: Array, relative: float, absolute: float) -> tuple[float, float]:
        low, high = -np.inf, np.inf
        for start in range(0, len(a), _TWIN_ITEMS):
            x, y = widened(self.a, a[start : start + _TWIN_ITEMS]), widened(self.b, b[start : start + _TWIN_ITEMS])
            with np.errstate(all="ignore"):
                y, slack = np.where(x < 0, -y, y), relative * np.abs(y) + absolute
                low = np.fmax.reduce((y - slack) / np.abs(x), initial=low)
                high = np.fmin.reduce((y + slack) / np.abs(x), initial=high)
            if low > high:
                break
        return float(low), float(high)

    def _differences_in_steps(self, a: Array, b: Array) -> Differences:
        total = Differences()
        for start in range(0, len(a), _TWIN_ITEMS):
            total = total.then(self._differences(a[start : start + _TWIN_ITEMS], b[start : start + _TWIN_ITEMS]), start)
        return total

    def _has_nan(self, a: Array) -> bool:
        # An 8-bit float can have several NaNs, which all widen to the same one.
        return bool(np.isnan(numbers(self.a, a)).any())

    def _differences(self, a: Array, b: Array) -> Differences:
        wrong = self.mismatches(a, b)
        counted = Differences(int(np.count_nonzero(wrong)), int(wrong.argmax()) if wrong.any() else -1)
        if self.a.kind == "opaque":
            return replace(counted, bit_balance=_checksum(self.a, a, b))
        x, y, d = widened(self.a, a), widened(self.b, b), self.distances(a, b)
        finite = np.isfinite(x) & np.isfinite(y)
        if not finite.all():
            counted = replace(
                counted,
                nonfinite_a=int(np.count_nonzero(wrong & ~np.isfinite(x))),
                nonfinite_b=int(np.count_nonzero(wrong & ~np.isfinite(y))),
                nans=int(np.count_nonzero(wrong & (np.isnan(x) | np.isnan(y)))),
            )
            x, y, d = x[finite], y[finite], d[finite]
        with np.errstate(all="ignore"):
            return replace(
                counted,
                max_abs=float(d.max(initial=0)),
                excess=float((d - self.noise * np.abs(x)).max(initial=0)),
                l1=float(d.sum()),
                dd=_dot(d, d),
                aa=_dot(x, x),
                bb=_dot(y, y),
                ab=_dot(x, y),
                bit_balance=_checksum(self.a, a, b) if self.a == self.b else 1,
            )


def _is_rounded(source: tuple[DType, Array], target: tuple[DType, Array], via: DType) -> bool:
    length, largest = len(source[1]), float_limits(via)[1]
    # Most tensors are ruled out by their first few elements.
    for start, end in itertools.pairwise([0, *range(64, length, _TWIN_ITEMS), length]):
        x, y = (widened(dtype, items[start:end]) for dtype, items in (source, target))
        expected, y = rounded(np.abs(x), via), np.where(x < 0, -y, y)
        overflowed = np.isnan(y) | ~np.isnan(x) & ((y == largest) | (y == np.inf))
        if not np.where(expected <= largest, y == expected, overflowed).all():
            return False
    return True


def _for_c(dtype: DType, items: Array) -> tuple[Array, int]:
    return (items, _C_KINDS[dtype.name]) if dtype.name in _C_KINDS else (numbers(dtype, items), _C_KINDS["float32"])


def _dot(x: Array, y: Array) -> float:
    # Not np.dot, whose BLAS starts threads of its own.
    return float(np.einsum("i,i", x.view("f8"), y.view("f8")))


def _checksum(dtype: DType, a: Array, b: Array) -> int:
    if dtype.kind == "float" and dtype.itemsize < 4:
        a, b = numbers(dtype, a).astype("f4"), numbers(dtype, b).astype("f4")
    word = "u4" if a.itemsize % 4 == 0 else "u1"
    return (int(a.view(word).sum(dtype="u8")) - int(b.view(word).sum(dtype="u8"))) % 2**32
