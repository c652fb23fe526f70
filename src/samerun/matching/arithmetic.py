"""What a converter does to each number: a factor, an offset, and rounding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samerun.core.dtypes import DTYPES, DType, epsilon
from samerun.core.numbers import Array, cast, float_limits

_NARROW_TYPES = (DTYPES["bfloat16"], DTYPES["float16"], DTYPES["float32"])
_FEWEST_FITTED = 8  # some factor and offset turn any two numbers into any other two
_LEAST_EXPLAINED = 0.75
_MASKED = -0.99e9  # what masks add in place of minus infinity


class Arithmetic(NamedTuple):
    """B is `scale * A + offset`, rounded to `via` if given, and then to its own type."""

    scale: float = 1.0
    offset: float = 0.0
    via: DType | None = None

    @property
    def is_affine(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def is_reproducible(self) -> bool:
        """True if every program gets the same bits: the factor and offset need no rounding themselves."""
        return abs(math.frexp(self.scale)[0]) == 0.5 and (self.offset * 16).is_integer()

    def apply(self, values: Array) -> Array:
        """The result before any rounding."""
        return values.astype("f8") * self.scale + self.offset if self.is_affine else values


def mismatches(a: Array, b: Array, arithmetic: Arithmetic, dtype: DType, slack: float | None = None) -> Array:
    """Where the numbers `b`, stored as `dtype`, are not what the arithmetic makes of the numbers `a`.

    Rounding must be exact, to nearest, and not overflow. But with a `slack`, or a factor that programs round in
    different ways, `b` may be off by a last place and that slack.
    """
    with np.errstate(all="ignore"):
        wanted = arithmetic.apply(a)
        if dtype.kind != "float":
            return np.asarray(wanted != b)
        if slack is None and arithmetic.is_reproducible:
            wrong = cast(cast(wanted, arithmetic.via), dtype) != b
            if arithmetic.is_affine and wrong.any():  # narrow types compute in float32
                wrong &= cast(cast(wanted.astype("f4"), arithmetic.via), dtype) != b
            wrong |= np.isinf(b) & np.isfinite(wanted) & (wanted > _MASKED)
        else:
            types = [dtype, arithmetic.via or dtype]
            least = max(epsilon(each) * float_limits(each)[0] for each in types)
            terms = np.abs(wanted - arithmetic.offset) + abs(arithmetic.offset)
            room = max(1e-12, 2e-7 * (dtype.itemsize < 8), *map(epsilon, types)) * terms + least + (slack or 0)
            wrong = ~(np.abs(wanted - b) <= room) & (wanted != b)
        if wrong.any():
            wrong &= ~(np.isnan(a) & np.isnan(b))
        return np.asarray(wrong)


def fit(a: Array, b: Array, dtype: DType, slack: float | None = None) -> Arithmetic | None:
    """The simplest arithmetic that turns the sample `a` into `b`, or else nearly all of it. None if none does."""
    best, least_wrong = None, (1 - _LEAST_EXPLAINED) * a.size
    for arithmetic in _candidates(a, b, dtype):
        # A loose rule must not take the place of a strict one with a few faults.
        if best is not None and not arithmetic.is_reproducible:
            break
        wrong = int(np.count_nonzero(mismatches(a, b, arithmetic, dtype, slack)))
        if wrong == 0:
            return arithmetic
        if wrong < least_wrong:
            best, least_wrong = arithmetic, wrong
    return best


def _candidates(a: Array, b: Array, dtype: DType) -> Iterator[Arithmetic]:
    yield Arithmetic()
    if dtype.kind != "float" or a.size < _FEWEST_FITTED:
        return
    with np.errstate(all="ignore"):
        narrower = [via for via in _NARROW_TYPES if via != dtype and np.array_equal(cast(b, via), b)]
    vias = [via for via in narrower if epsilon(via) > epsilon(dtype)]
    yield from (Arithmetic(via=via) for via in vias)
    finite = np.isfinite(a) & np.isfinite(b)
    x, y = a[finite].astype("f8"), b[finite].astype("f8")
    if x.size < _FEWEST_FITTED or x.min() == x.max() or y.min() == y.max():
        return
    choices = [Arithmetic(scale, offset) for scale, offset in _affine_fits(x, y, epsilon(vias[0] if vias else dtype))]
    for choice in sorted(dict.fromkeys(choices), key=lambda choice: not choice.is_reproducible):
        yield from (choice._replace(via=via) for via in (None, *vias))


def _affine_fits(x: Array, y: Array, precision: float) -> Iterator[tuple[float, float]]:
    """Factors and offsets that differ from 1 and 0 by more than rounding, each with the fewest digits that will do."""
    size = float(np.sqrt(np.mean(y * y)))
    centred = x - x.mean()
    slope = float(np.sum(centred * y) / np.sum(centred * centred))
    ratios = y[x != 0] / x[x != 0]
    for scale, has_offset in ((1.0, True), (float(np.median(ratios)), False), (slope, True)):
        for digits in (precision * 2, precision / 8):
            short = _shortest(scale, abs(scale) * digits)
            offset = _shortest(float(np.median(y - short * x)), size * digits) if has_offset else 0.0
            if short and (abs(short - 1) > 4 * precision or abs(offset) > 4 * precision * size):
                yield short, offset


def _shortest(number: float, room: float) -> float:
    """The simplest number within `room` of this one."""
    if not math.isfinite(number) or abs(number) <= room:
        return 0.0
    power_of_two = math.copysign(2.0 ** min(round(math.log2(abs(number))), 1000), number)
    choices = [power_of_two, *(float(f"{number:.{digits}g}") for digits in range(1, 18))]
    return next(choice for choice in choices if abs(choice - number) <= room)
