"""One tensor at a boundary in B: finding A's, and putting it and its gradient in the place of B's own."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .alignment import Alignment, Fetch, RowMap, alignments
from .recording import CallKey, RecordedPass, StoredTensor
from .values import Array, Distance, HostTensor, distance, epsilon_of


class TensorAddress(NamedTuple):
    """Which tensor of a pass: that of this call, on this side, in this role."""

    call: CallKey
    side: str
    role: str

    def value(self, source: RecordedPass) -> StoredTensor | None:
        call = source.calls.get(self.call)
        return call.values[self.side].get(self.role) if call else None

    def gradient(self, count: int) -> Fetch:
        """Fetches its gradient in the backward pass after `count` earlier ones."""

        def fetch(source: RecordedPass) -> StoredTensor | None:
            call = source.calls.get(self.call)
            gradients = call.gradients.get((self.side, self.role), []) if call else []
            return gradients[count] if count < len(gradients) else None

        return fetch


class Counterpart(NamedTuple):
    """A tensor of A that one of B may stand for, and how far apart the two are."""

    place: TensorAddress
    alignment: Alignment
    padding: Array | None
    """Where B's own values stay."""
    distance: Distance
    is_sure: bool
    """False if it may be another tensor altogether, such as a mean over another batch."""

    def expected(self, own: Array) -> Array:
        taken = self.alignment.take(self.place.value, own)
        assert taken is not None
        return taken if self.padding is None else _outside(self.padding, taken, own)


def closest(
    value: HostTensor,
    places: Iterable[TensorAddress],
    row_maps: Sequence[RowMap],
    padding: Array | None,
    world: int,
    limit: float,
) -> Counterpart | None:
    """The first of A's tensors that agrees with the value. Failing that, the closest; a sure one if possible."""
    best = None
    for match in _matches(value, places, row_maps, padding, world):
        if match.distance.relative <= limit:
            return match
        if best is None or _doubt(match) < _doubt(best):
            best = match
    return best


def _doubt(match: Counterpart) -> tuple[bool, float]:
    return not match.is_sure, match.distance.relative


def _matches(
    value: HostTensor, places: Iterable[TensorAddress], row_maps: Sequence[RowMap], padding: Array | None, world: int
) -> Iterator[Counterpart]:
    own = value.array
    ways = [(alignment, alignment.order is None) for alignment in alignments(row_maps, own.ndim, world)]
    if not row_maps[0].is_whole:
        # A table of positions is the same for any batch.
        ways.append((Alignment(RowMap(row_maps[0].passes[:1])), False))
    for place in places:
        stored = next(filter(None, map(place.value, row_maps[0].passes)), None)
        if stored is None or bool(epsilon_of(stored.dtype)) != value.is_float:
            continue
        for alignment, is_sure in ways:
            expected = alignment.take(place.value, own)
            if expected is None:
                continue
            yield Counterpart(place, alignment, None, distance(own, expected), is_sure)
            if padding is not None and (own.shape[:2] == padding.shape or own.shape[:1] == (padding.size,)):
                yield Counterpart(place, alignment, padding, distance(own, _outside(padding, expected, own)), is_sure)


def _outside(padding: Array, expected: Array, own: Array) -> Array:
    by_token = (padding.size, -1)
    return np.where(padding.reshape(-1, 1), own.reshape(by_token), expected.reshape(by_token)).reshape(own.shape)


def disturbed(array: Array, noise: float, seed: int) -> Array:
    """With each element off by about `noise` of itself, but for those that this could take to infinity, as in masks."""
    if not noise or array.dtype.kind != "f":
        return array
    factors = 1 + noise * np.random.default_rng(seed).standard_normal(array.shape, "f4")
    may_overflow = np.abs(array) > np.finfo(array.dtype).max / 2
    return np.asarray(array * np.where(may_overflow, np.float32(1), factors))


@dataclass(eq=False)
class FedSlot:
    """The slot of a tensor that A's takes the place of."""

    match: Counterpart
    noise: float
    seed: int
    judge: "Callable[[FedSlot, HostTensor, Array], Array | None] | None"
    """Given B's gradient and A's, it measures the one against the other and says what B is to go on with."""
    gradients: int = 0
    """How many backward passes have reached it."""
    is_differentiable: bool = False

    def replacement(self, own: Callable[[], Array]) -> Array | None:
        if not self.match.distance.dd and not self.noise:
            return None
        return disturbed(self.match.expected(own()), self.noise, self.seed)

    def expect_gradient(self) -> None:
        self.is_differentiable = True

    def gradient(self, value: HostTensor) -> Array | None:
        if self.judge is None:
            return None
        fetch = self.match.place.gradient(self.gradients)
        self.gradients += 1
        # Rows that A lacks come as NaN, since B's own must not be multiplied by the factor between the two losses.
        expected = self.match.alignment.take(fetch, np.broadcast_to(np.float32(math.nan), value.array.shape))
        return None if expected is None else self.judge(self, value, expected)

    @property
    def lacks_gradient(self) -> bool:
        """True if A's tensor got a gradient, and B's could have and did not."""
        passes = self.match.alignment.row_map.passes
        return self.is_differentiable and not self.gradients and all(map(self.match.place.gradient(0), passes))
