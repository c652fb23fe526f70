"""A run's loss against the learnt limits."""

from typing import NamedTuple

import numpy as np

from samerun.core.series import Floats
from samerun.gating import noise
from samerun.gating.align import WARM_UP, Band, progress
from samerun.gating.noise import TUNING, Model, Tests, Tuning

_LARGEST_RESIDUAL = 1e6
_LEAST_SPIKE = 0.005
_SPIKE_OVER_GOOD = 2.5
_POINTS_PER_SPIKE = 100
# As multiples of the plain tests' limits.
_PLAINLY_HIGH, _SUSPICIOUSLY_LOW = 1.5, 2


class Scale(NamedTuple):
    """Turns losses into residuals: a log ratio, or where a loss reaches zero, a share of the typical loss."""

    center: Floats
    size: float | None

    def residuals(self, values: Floats) -> Floats:
        if self.size is None:
            found = np.log(np.maximum(values / self.center, 1e-3))
        else:
            found = (values - self.center) / self.size
        clipped: Floats = np.clip(found, -_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
        return clipped

    def fraction(self, residual: float) -> float:
        return float(np.expm1(min(residual, 700))) if self.size is None else float(residual)


class Rise(NamedTuple):
    """A test's estimate and limit, as fractions, over the points from `first` to `last`."""

    measured: float
    limit: float
    level: float
    """The plain mean there, which the estimate differs from by the run's own offset."""
    first: int
    last: int


class LossResult(NamedTuple):
    nearest: Rise
    """The test that went farthest past its limit, or came near it, or else the mean of the second half."""
    departs: int | None
    """The point from which the run is too high. None if it is not."""
    low: Rise | None
    spikes: list[int]


class LossGate:
    def __init__(
        self, band: Band, alpha: float, alignment_error: Floats | None = None, tuning: Tuning = TUNING
    ) -> None:
        where, center = progress(band.steps), band.center
        counted = where > WARM_UP
        positive = (band.values[:, counted] > 0).all()
        self.scale = Scale(center, None if positive else float(np.abs(band.values[:, counted]).mean()) or 1.0)
        good = np.nan_to_num(self.scale.residuals(band.values))
        self.bias = good.mean(axis=0)
        good = good - self.bias
        if alignment_error is not None and alignment_error.any():
            # The error of comparing unlike steps counts as more noise between the good runs.
            signs = np.resize([1.0, -1.0], len(good))
            good = good + np.outer(
                signs - signs.mean(), alignment_error / (self.scale.size or np.where(center > 0, center, 1))
            )
        self.model: Model = noise.fit(where, good, alpha, tuning)
        self.where = where
        self.spike_limit = max(_LEAST_SPIKE, _SPIKE_OVER_GOOD * np.abs(good[:, counted]).max())

    def smallest_rise(self) -> float:
        return self.scale.fraction(self.model.smallest_rise())

    def examine(self, values: Floats) -> LossResult:
        """Judge a run's values at the band's steps."""
        model = self.model
        residuals = np.nan_to_num(self.scale.residuals(values)) - self.bias
        points, spikes = self._without_spikes(residuals)
        blocks = model.blocks(points)
        falls = -(model.plain.weights @ blocks) / model.plain.limits
        low = None
        if falls.max() > _SUSPICIOUSLY_LOW:
            low = self._rise(model.plain, int(falls.argmax()), blocks, sign=-1)

        # A block far too low may not make up for others that are too high.
        lowest = -np.maximum(5 * model.deviations, model.plain.limits.max())
        blocks = np.maximum(blocks, lowest)
        without_peak, peak = _without_peak(blocks)
        # The GLS tests hold only near the good runs. They would take a run that starts too low and ends as usual
        # for one that rises, and explain part of a large rise away.
        far_from_good = falls.max() > 1 or _share_of_limit(model.plain, without_peak).max() > _PLAINLY_HIGH
        tests = model.plain if far_from_good else model.gls
        share_with_peak = _share_of_limit(tests, blocks)
        share = np.minimum(share_with_peak, _share_of_limit(tests, without_peak))
        if not share.max() <= 1:
            rise = self._rise(tests, int(share.argmax()), blocks)
            return LossResult(rise, self._departure(tests, points, blocks), low, spikes)

        if share_with_peak.max() > 1:
            start = int(model.starts[peak])
            highest = start + int(residuals[start : start + model.counts[peak]].argmax())
            spikes = sorted({*spikes, highest})
        second_half = len(blocks)
        shown = int(share.argmax()) if share.max() > 0.5 else second_half
        nearest = self._rise(tests, shown, without_peak if share_with_peak[shown] > 1 else blocks)
        return LossResult(nearest, None, low, spikes)

    def _without_spikes(self, residuals: Floats) -> tuple[Floats, list[int]]:
        """Lower a few single high points to their higher neighbour, and list them. The last point is never lowered."""
        floor = _higher_neighbour(residuals)
        excess = np.where(self.where > WARM_UP, residuals - np.maximum(floor, 0), 0)
        spikes = np.flatnonzero(excess > self.spike_limit)
        allowed = 1 + len(residuals) // _POINTS_PER_SPIKE
        spikes = spikes[np.argsort(-excess[spikes])[:allowed]]
        lowered = residuals.copy()
        lowered[spikes] = floor[spikes]
        return lowered, sorted(spikes.tolist())

    def _rise(self, tests: Tests, test: int, blocks: Floats, sign: int = 1) -> Rise:
        inside, model = np.flatnonzero(tests.windows[test]), self.model
        estimate, level = tests.weights[test] @ blocks, model.plain.weights[test] @ blocks
        return Rise(
            self.scale.fraction(estimate if level > 0 else level),
            self.scale.fraction(sign * tests.limits[test]),
            self.scale.fraction(level),
            int(model.starts[inside[0]]),
            int(model.starts[inside[-1]] + model.counts[inside[-1]] - 1),
        )

    def _departure(self, tests: Tests, points: Floats, blocks: Floats) -> int:
        """The likeliest start of a jump, or an earlier point from which the run stays clear of the noise."""
        model = self.model
        block = int(tests.windows[(tests.weights @ blocks / tests.deviations).argmax()].argmax())
        edges = np.append(model.starts, len(points))
        start, stop = int(edges[max(block - 1, 0)]), int(edges[min(block + 2, len(blocks))])
        offset = points[edges[0] : start].mean() if start > edges[0] else 0
        jump = start + onset(points[start:] - offset, stop - start)
        noise_at = 3 * np.interp(self.where, model.positions, model.deviations)
        within = np.flatnonzero(points[: jump + 1] <= np.maximum(noise_at, tests.limits.min())[: jump + 1])
        return min(jump, int(within[-1]) + 1) if len(within) else 0


def onset(residuals: Floats, before: int | None = None) -> int:
    """The index, below `before`, at which a rise that lasts to the end most likely starts."""
    totals = np.cumsum(residuals[::-1])[::-1]
    counts = np.arange(len(totals), 0, -1)
    scores = totals / np.sqrt(counts)
    return int(scores[:before].argmax())


def _share_of_limit(tests: Tests, blocks: Floats) -> Floats:
    """Each test's estimate divided by its limit. At most zero for a window that lies below the good runs."""
    estimates = tests.weights @ blocks
    return np.where(tests.windows @ blocks > 0, estimates, np.minimum(estimates, 0)) / tests.limits


def _higher_neighbour(values: Floats) -> Floats:
    """For each value, the higher of its neighbours. The last value is returned unchanged."""
    if len(values) < 3:
        return values
    return np.concatenate([values[1:2], np.maximum(values[:-2], values[2:]), values[-1:]])


def _without_peak(blocks: Floats) -> tuple[Floats, int]:
    """Lower the block that sticks out most to its higher neighbour. Returns the blocks and its index."""
    floor = _higher_neighbour(blocks)
    peak, lowered = int((blocks - floor).argmax()), blocks.copy()
    lowered[peak] = floor[peak]
    return lowered, peak
