"""All that one reading of two tensors tells: statistics, and the explanations that no element has yet ruled out."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from samerun.core.dtypes import DTYPES, DType
from samerun.core.numbers import Array
from samerun.kernels.compare import Comparer, Differences

MOST_SAMPLES = 8
_NARROW_FLOATS = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")


class Sample(NamedTuple):
    """One mismatch: its flat position, and each side's bytes there."""

    position: int
    a: bytes
    b: bytes


class Cast(NamedTuple):
    """One side, 0 for A or 1 for B, is the other rounded to `via`."""

    rounded_side: int
    via: DType


class Evidence(NamedTuple):
    """Positions count from the start of the whole tensor."""

    differences: Differences
    samples: tuple[Sample, ...]
    """The first mismatch, and all of them if they are at most MOST_SAMPLES."""
    factors: tuple[float, float]
    casts: tuple[Cast, ...]
    norm: float

    def then(self, later: "Evidence", order: float | None) -> "Evidence":
        return Evidence(
            self.differences.then(later.differences, 0),
            (self.samples + later.samples)[:MOST_SAMPLES],
            (max(self.factors[0], later.factors[0]), min(self.factors[1], later.factors[1])),
            tuple(cast for cast in self.casts if cast in later.casts),
            _joined_norm(self.norm, later.norm, order),
        )


def examine(chunks: Iterable[tuple[Array, Array]], position: int, comparer: Comparer, order: float | None) -> Evidence:
    """`chunks` follow one another from `position` on. `order` is that of the norm to take, if any."""
    total, norm = Differences(), 0.0
    samples: list[Sample] = []
    low, high = -math.inf, math.inf
    casts = _possible_casts(comparer.a, comparer.b)
    for a, b in chunks:
        found = comparer.differences(a, b)
        total = total.then(found, position)
        if found.mismatched and (total.mismatched <= MOST_SAMPLES or not samples):
            few = 1 < found.mismatched <= MOST_SAMPLES
            places = np.flatnonzero(comparer.mismatches(a, b)).tolist() if few else [found.first]
            samples += [Sample(position + i, a[i].tobytes(), b[i].tobytes()) for i in places]
        if low <= high:
            allowed = comparer.factors(a, b)
            low, high = max(low, allowed[0]), min(high, allowed[1])
        if casts:
            casts = tuple(cast for cast in casts if comparer.is_cast(a, b, *cast))
        if order is not None:
            norm = _joined_norm(norm, _norm(comparer, a, b, order), order)
        position += len(a)
    return Evidence(total, tuple(samples), (low, high), casts, norm)


@functools.cache
def _possible_casts(a: DType, b: DType) -> tuple[Cast, ...]:
    """Those to a side's own type come first."""
    if a.kind != "float" or b.kind != "float":
        return ()
    casts = [
        Cast(side, via)
        for side, source, target in ((1, a, b), (0, b, a))
        for via in dict.fromkeys([target, *(DTYPES[name] for name in _NARROW_FLOATS)])
        if via != source and via.itemsize <= min(source.itemsize, target.itemsize)
    ]
    return tuple(sorted(casts, key=lambda cast: cast.via != (a, b)[cast.rounded_side]))


def _norm(comparer: Comparer, a: Array, b: Array, order: float) -> float:
    if comparer.a.kind == "opaque":
        return 0.0
    distances = comparer.distances(a, b)
    distances = distances[np.isfinite(distances)]
    largest = float(distances.max(initial=0))
    if order == 0:
        return float(np.count_nonzero(distances))
    if largest == 0 or order == math.inf:
        return largest
    # Scaled, so that high powers neither overflow nor vanish.
    with np.errstate(all="ignore"):
        return float(largest * np.sum((distances / largest) ** order) ** (1 / order))


def _joined_norm(first: float, second: float, order: float | None) -> float:
    small, large = sorted((first, second))
    if not order or not small:
        return small + large
    with np.errstate(all="ignore"):
        return float(large * np.float64(1 + (small / large) ** order) ** (1 / order))
