"""All that one reading of two tensors tells: statistics, and the explanations that no element has yet ruled out."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from samerun.core.dtypes import DTYPES, DType
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array
from samerun.core.rows import Rows
from samerun.kernels.compare import Comparer, Differences

MOST_SAMPLES = 8
_NARROW_FLOATS = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")


class Sample(msgspec.Struct, frozen=True, gc=False):
    """One mismatch: its flat position, and each side's bytes there."""

    position: int
    a: bytes
    b: bytes


class Cast(NamedTuple):
    """One side, 0 for A or 1 for B, is the other rounded to `via`."""

    rounded_side: int
    via: DType


class Evidence(msgspec.Struct, frozen=True, gc=False):
    differences: Differences
    samples: tuple[Sample, ...]
    """The first mismatch, and all of them if they are at most MOST_SAMPLES."""
    factors: tuple[float, float]
    casts: tuple[Cast, ...]
    norm: float

    def then(self, later: "Evidence", order: float | None) -> "Evidence":
        """The evidence of two parts of one tensor together. Their positions must count from the same place."""
        samples = sorted(self.samples + later.samples, key=operator.attrgetter("position"))
        return Evidence(
            self.differences.then(later.differences, 0),
            tuple(samples[:MOST_SAMPLES]),
            (max(self.factors[0], later.factors[0]), min(self.factors[1], later.factors[1])),
            tuple([cast for cast in self.casts if cast in later.casts]),
            _joined_norm(self.norm, later.norm, order),
        )

    def moved(self, place: Callable[[int], int]) -> "Evidence":
        """With each position put through `place`, which keeps their order."""
        if not self.differences.mismatched:
            return self
        samples = tuple([Sample(place(sample.position), sample.a, sample.b) for sample in self.samples])
        differences = replace(self.differences, first=place(self.differences.first))
        return replace(self, differences=differences, samples=samples)


def examine(
    a: Rows, b: Rows, comparer: Comparer, order: float | None, earlier: Evidence | None = None
) -> list[Evidence]:
    """The evidence of each pair of rows. `order` is that of the norm to take, if any.

    What `earlier`, the evidence of the same tensor's items before these, has settled is not looked for again.
    """
    differences = comparer.differences_by_row(a, b)
    if earlier and earlier.differences.mismatched > MOST_SAMPLES:
        samples: list[tuple[Sample, ...]] = [()] * a.count
    else:
        samples = [_samples(a, b, row, comparer, found) for row, found in enumerate(differences)]
    if earlier and earlier.factors[0] > earlier.factors[1]:
        factors = [earlier.factors] * a.count
    else:
        factors = comparer.factors_by_row(a, b)
    casts: list[tuple[Cast, ...]] = [()] * a.count
    for cast in earlier.casts if earlier else _possible_casts(comparer.a, comparer.b):
        for row in itertools.compress(range(a.count), comparer.is_cast_by_row(a, b, *cast)):
            casts[row] += (cast,)
    norms = [0.0] * a.count
    if order is not None:
        norms = [_norm(comparer, x, y, order) for x, y in zip(a.array(), b.array(), strict=True)]
    return list(map(Evidence, differences, samples, factors, casts, norms))


def _samples(a: Rows, b: Rows, row: int, comparer: Comparer, found: Differences) -> tuple[Sample, ...]:
    if not found.mismatched:
        return ()
    if not 1 < found.mismatched <= MOST_SAMPLES:
        return (Sample(found.first, a.item(row, found.first), b.item(row, found.first)),)
    places = np.flatnonzero(comparer.mismatches(a.array()[row], b.array()[row])).tolist()
    return tuple([Sample(place, a.item(row, place), b.item(row, place)) for place in places])


@functools.cache
def _possible_casts(a: DType, b: DType) -> tuple[Cast, ...]:
    """The casts that could turn one side into the other. Those to a side's own type come first."""
    if a.kind != "float" or b.kind != "float":
        return ()
    casts = []
    for side, source, target in ((1, a, b), (0, b, a)):
        for via in dict.fromkeys([target, *(DTYPES[name] for name in _NARROW_FLOATS)]):
            if via != source and via.itemsize <= min(source.itemsize, target.itemsize):
                casts.append(Cast(side, via))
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
