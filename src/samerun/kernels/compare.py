"""Comparing raw items: in C for floats of up to 32 bits, else in NumPy.

Each `by_row` method answers for every pair of rows in one call.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import msgspec

from samerun import kernels
from samerun.core.dtypes import DType, epsilon
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array, float_limits, numbers, rounded, widened
from samerun.core.rows import Rows

_C_KINDS = {"float32": 0, "bfloat16": 1, "float16": 2}
_TWIN_ITEMS = 1 << 15  # bounds the float64 temporaries, and keeps them in cache
_FIRST_ITEMS = 64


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
    """A checksum of `a` less that of `b`, whatever the order: zero if they hold the same items."""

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

    def identical_by_row(self, a: Rows, b: Rows) -> list[bool]:
        if self.a != self.b:
            return [False] * a.count
        if kernels.native:
            return list(kernels.native.equal(a.data, b.data, a.count))
        return list((a.array() == b.array()).all(axis=1).tolist())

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

    def differences_by_row(self, a: Rows, b: Rows) -> list[Differences]:
        if kernels.native and self._fits_c and not (self.bitwise and _has_8_bit_nan(a)):
            found = kernels.native.differences(*_for_c(a), *_for_c(b), a.count, self.rtol, self.atol, self.noise)
            return list(itertools.starmap(Differences, found))
        return self._twin_differences(a.array(), b.array())

    def factors_by_row(self, a: Rows, b: Rows) -> list[tuple[float, float]]:
        """The interval of all `s` for which `b` is `s * a`, to rounding. With none, its ends are reversed."""
        if not {self.a.kind, self.b.kind} <= {"float", "int"}:
            return [(math.inf, -math.inf)] * a.count
        relative = self.epsilon + 4 * (2.0**-23 if self._fits_c else 2.0**-52)
        absolute = 2.0**-24 if self.b.name == "float16" else 2.0**-126
        if kernels.native and self._fits_c:
            return list(kernels.native.factors(*_for_c(a), *_for_c(b), a.count, relative, absolute))
        return self._twin_factors(a.array(), b.array(), relative, absolute)

    def is_cast_by_row(self, a: Rows, b: Rows, side: int, via: DType) -> list[bool]:
        """Whether one side, 0 for `a` or 1 for `b`, is the other rounded to `via`. An overflow may also saturate."""
        source, target = (a, b) if side else (b, a)
        if kernels.native and self._fits_c:
            operands = (*_for_c(source), *_for_c(target), a.count)
            return list(kernels.native.is_rounded(*operands, epsilon(via), *float_limits(via)))
        return _twin_is_rounded(source, target, via)

    def _twin_factors(self, a: Array, b: Array, relative: float, absolute: float) -> list[tuple[float, float]]:
        low, high = np.full(len(a), -np.inf), np.full(len(a), np.inf)
        for rows, columns in _search(a, lambda rows: low[rows] <= high[rows]):
            x, y = widened(self.a, a[rows, columns]), widened(self.b, b[rows, columns])
            with np.errstate(all="ignore"):
                y, slack = np.where(x < 0, -y, y), relative * np.abs(y) + absolute
                low[rows] = np.fmax(low[rows], np.fmax.reduce((y - slack) / np.abs(x), axis=1))
                high[rows] = np.fmin(high[rows], np.fmin.reduce((y + slack) / np.abs(x), axis=1))
        return list(zip(low.tolist(), high.tolist(), strict=True))

    def _twin_differences(self, a: Array, b: Array) -> list[Differences]:
        totals: list[Differences] = []
        for rows in _row_steps(a):
            found = self._differences(a[rows, :_TWIN_ITEMS], b[rows, :_TWIN_ITEMS])
            for start in range(_TWIN_ITEMS, a.shape[1], _TWIN_ITEMS):  # Such long rows come one at a time.
                step = rows, slice(start, start + _TWIN_ITEMS)
                found = [found[0].then(self._differences(a[step], b[step])[0], start)]
            totals += found
        return totals

    def _differences(self, a: Array, b: Array) -> list[Differences]:
        if not a.size:
            return [Differences()] * len(a)
        wrong = self.mismatches(a, b)
        mismatched = np.count_nonzero(wrong, axis=1)
        fields = {"mismatched": mismatched, "first": np.where(mismatched, wrong.argmax(axis=1), -1)}
        fields["bit_balance"] = _checksum(self.a, a, b) if self.a == self.b else np.ones(len(a), int)
        if self.a.kind != "opaque":
            fields |= self._sums(a, b, wrong)
        rows = zip(*[column.tolist() for column in fields.values()], strict=True)
        return [Differences(**dict(zip(fields, row, strict=True))) for row in rows]

    def _sums(self, a: Array, b: Array, wrong: Array) -> dict[str, Array]:
        x, y, d = widened(self.a, a), widened(self.b, b), self.distances(a, b)
        fields = {}
        finite = np.isfinite(x) & np.isfinite(y)
        if not finite.all():
            fields["nonfinite_a"] = np.count_nonzero(wrong & ~np.isfinite(x), axis=1)
            fields["nonfinite_b"] = np.count_nonzero(wrong & ~np.isfinite(y), axis=1)
            fields["nans"] = np.count_nonzero(wrong & (np.isnan(x) | np.isnan(y)), axis=1)
            x, y, d = (np.where(finite, values, 0) for values in (x, y, d))
        with np.errstate(all="ignore"):
            fields["max_abs"] = d.max(axis=1)
            fields["excess"] = (d - self.noise * np.abs(x)).max(axis=1, initial=0)
            fields["l1"] = d.sum(axis=1)
            return fields | {"dd": _dot(d, d), "aa": _dot(x, x), "bb": _dot(y, y), "ab": _dot(x, y)}


def _twin_is_rounded(source: Rows, target: Rows, via: DType) -> list[bool]:
    sources, targets = source.array(), target.array()
    holds, largest = np.ones(source.count, bool), float_limits(via)[1]
    for rows, columns in _search(sources, holds.__getitem__):
        x, y = widened(source.dtype, sources[rows, columns]), widened(target.dtype, targets[rows, columns])
        expected, y = rounded(np.abs(x), via), np.where(x < 0, -y, y)
        overflowed = np.isnan(y) | ~np.isnan(x) & ((y == largest) | (y == np.inf))
        holds[rows] &= np.where(expected <= largest, y == expected, overflowed).all(axis=1)
    return list(holds.tolist())


def _row_steps(matrix: Array, columns: int | None = None) -> Iterator[slice]:
    """As many rows at a time as the twin has room for, with this many columns of each."""
    step = max(_TWIN_ITEMS // max(columns or matrix.shape[1], 1), 1)
    return (slice(first, first + step) for first in range(0, len(matrix), step))


def _search(matrix: Array, is_open: Callable[[slice], Array]) -> Iterator[tuple[slice, slice]]:
    """Blocks of rows and columns, less those with no row still open. Most rows are settled by their first few items."""
    cuts = [*range(0, matrix.shape[1], _TWIN_ITEMS), matrix.shape[1]]
    if matrix.shape[1] > _FIRST_ITEMS:
        cuts.insert(1, _FIRST_ITEMS)
    for start, end in itertools.pairwise(cuts):
        for rows in _row_steps(matrix, end - start):
            if is_open(rows).any():
                yield rows, slice(start, end)


def _for_c(rows: Rows) -> tuple[memoryview | Array, int]:
    if rows.dtype.name in _C_KINDS:
        return rows.data, _C_KINDS[rows.dtype.name]
    return numbers(rows.dtype, rows.array()), _C_KINDS["float32"]


def _has_8_bit_nan(rows: Rows) -> bool:
    """An 8-bit float can have several NaNs, which all widen to the same one."""
    return rows.dtype.itemsize == 1 and bool(np.isnan(numbers(rows.dtype, rows.array())).any())


def _dot(x: Array, y: Array) -> Array:
    # Not np.dot, whose BLAS starts threads of its own.
    return np.asarray(np.einsum("ij,ij->i", x.view("f8"), y.view("f8")))


def _checksum(dtype: DType, a: Array, b: Array) -> Array:
    if dtype.kind == "float" and dtype.itemsize < 4:
        a, b = numbers(dtype, a).astype("f4"), numbers(dtype, b).astype("f4")
    word = "u4" if a.itemsize % 4 == 0 else "u1"
    return np.asarray(a.view(word).sum(axis=1, dtype="u4") - b.view(word).sum(axis=1, dtype="u4"))
