"""The backward pass in B: each gradient at a boundary against A's."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from .feeding import FedSlot, disturbed
from .recording import Record
from .scopes import Scope
from .values import Array, Distance, HostTensor, distance, epsilon_of, rounding_limit

_LARGEST_DENOMINATOR = 64


class BackwardFollower:
    """Measures gradients up to one factor, since a micro-batch's loss, or a scaled one, is a multiple of A's.

    The first gradient of a backward pass gives that factor. The weights' gradients show whether it is right.
    """

    def __init__(self, emit: Callable[..., None], noise: float) -> None:
        self._emit = emit
        self._noise = noise
        self._seeds = itertools.count(1 << 32)
        self._factor: float | None = None
        self._is_first = True
        self._is_scaled = False

    def begin(self, *, is_scaled: bool) -> None:
        self._is_scaled = is_scaled
        self._factor = None
        self._is_first = True

    def judge(
        self, owner: Scope, place: Record, is_sure: bool, slot: FedSlot, value: HostTensor, expected: Array
    ) -> Array | None:
        """Measure a gradient that the call `owner` made. Returns A's, or None where B is to keep its own."""
        lacking = np.isnan(expected)
        own = value.array
        is_partial = lacking.any()
        if is_partial:
            own, expected = np.where(lacking, 0, own), np.where(lacking, 0, expected)
        epsilon = max(owner.epsilon, epsilon_of(value.dtype))
        limit = 2 * rounding_limit(epsilon, owner.terms)
        factor = self._factor
        if factor is None:
            factor = _simplest(distance(own, expected).factor, limit / 8) or 1.0
        if factor != 1:
            expected = np.multiply(expected, factor, dtype=np.result_type(expected, "f4"))
        apart = distance(own, expected)
        if limit < apart.relative < math.inf and not owner.is_exact:
            apart = _without_flips(own, expected, apart, epsilon)
        if self._is_scaled and not math.isfinite(apart.dd):
            return None  # The loss scaler must see its overflow.
        if not is_sure and apart.relative > limit + 10 * self._noise:
            return None
        figures = {"distance": apart.relative, "gap": apart.gap, "norm": apart.norm, "limit": limit}
        figures |= {"factor": apart.factor, "beyond_factor": apart.beyond_factor, "loss_factor": factor}
        self._emit(
            "backward", **place, **figures, count=slot.gradients, is_first=self._is_first, random=owner.is_random
        )
        if apart.aa:
            self._factor = factor
            # The gradient of the loss itself is 1, whatever the loss.
            self._is_first &= own.size == 1
        if not apart.dd and not self._noise:
            return None
        fed = disturbed(expected, self._noise, next(self._seeds))
        return np.where(lacking, value.array, fed) if is_partial else fed


def _without_flips(own: Array, expected: Array, apart: Distance, epsilon: float) -> Distance:
    """The distance without the worst share `epsilon` of the elements, if those make up most of it.

    Rounding takes about so many across the kink of a ReLU or a maximum, and their gradients are then wholly different.
    """
    count = int(own.size * epsilon)
    if not count:
        return apart
    squares = np.square(np.subtract(own, expected, dtype="f4")).reshape(-1)
    squares.partition(own.size - count)
    rest = float(squares[:-count].sum(dtype="f8"))
    return apart._replace(dd=rest, da=0.0) if rest < apart.dd / 2 else apart


def _simplest(factor: float, tolerance: float) -> float:
    """The whole number or simple fraction within the tolerance, such as 4 for 3.9999; or else the factor itself."""
    if 0 < abs(factor) < 1:
        return 1 / _simplest(1 / factor, tolerance)
    fraction = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR)
    for simple in (float(round(fraction)), float(fraction)):
        if abs(simple - factor) <= tolerance * abs(factor):
            return simple
    return factor
