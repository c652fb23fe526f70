"""A run's loss against the learnt limits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun.core.series import Floats, Series
from samerun.gating import noise
from samerun.gating.align import WARM_UP, Band, progress, stretches
from samerun.gating.noise import TUNING, NoiseModel, Tests, Tuning

_LARGEST_RESIDUAL = 1e6
_LEAST_SPIKE = 0.005
_SPIKE_OVER_GOOD = 2.5
_POINTS_PER_SPIKE = 100
# As multiples of the plain tests' limits.
_PLAINLY_HIGH, _SUSPICIOUSLY_LOW = 1.5, 2
# A burst's points all lie this high, and sum to this area without the highest: five at twice the usual loss, or two at
# 13 times. Good runs' spikes are briefer.
_LEAST_BURST, _LEAST_WARM_UP_BURST = 0.2, 0.7
_BURST_AREA = 2.5
# A run has left the good ones where it lies this many deviations above them, for this many points in a row.
_CLEAR_DEVIATIONS, _CLEAR_POINTS = 4, 3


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


class Fall(NamedTuple):
    """A loss far too low: its mean and the lowest that is usual, as fractions, over the points `first` to `last`."""

    measured: float
    limit: float
    first: int
    last: int
    departs: int


class Burst(NamedTuple):
    """Steps in a row at which the loss is far too high. The height and its limit are fractions."""

    first_step: int
    last_step: int
    height: float
    limit: float


class LossResult(NamedTuple):
    nearest: Rise
    """The test that went farthest past its limit, or came near it, or else the mean of the second half."""
    departs: int | None
    """The point from which the run is too high. None if it is not."""
    low: Fall | None
    spikes: list[int]


class LossGate:
    def __init__(
        self,
        band: Band,
        alpha: float,
        alignment_error: Floats | None = None,
        extra_variance: Floats | None = None,
        tuning: Tuning = TUNING,
    ) -> None:
        """`alignment_error` and `extra_variance` are noise that only the run under test has, in the loss's own unit."""
        self.steps = band.steps
        self.where = progress(band.steps)
        center = band.center
        counted = self.where > WARM_UP
        positive = (band.values[:, counted] > 0).all()
        self.scale = Scale(center, None if positive else float(np.abs(band.values[:, counted]).mean()) or 1.0)
        unit = self.scale.size or np.where(center > 0, center, 1)
        good = np.nan_to_num(self.scale.residuals(band.values))
        self.bias = good.mean(axis=0)
        good = good - self.bias
        if alignment_error is not None and alignment_error.any():
            # The error of comparing unlike steps counts as more noise between the good runs.
            signs = np.resize([1.0, -1.0], len(good))
            good = good + np.outer(signs - signs.mean(), alignment_error / unit)
        extra = np.zeros(len(center)) if extra_variance is None else extra_variance / unit**2
        self.model: NoiseModel = noise.fit(self.where, good, alpha, tuning, extra)
        self.point_variances = good.var(axis=0, ddof=1) + extra

        farthest = np.abs(good).max(axis=0) + 2 * np.sqrt(extra)
        self.spike_limit = max(_LEAST_SPIKE, _SPIKE_OVER_GOOD * farthest[counted].max())
        self.warm_up_limit = max(_LEAST_WARM_UP_BURST, _SPIKE_OVER_GOOD * farthest.max())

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
            low = self._fall(int(falls.argmax()), values, points, blocks)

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

    def burst(self, logged: Series) -> Burst | None:
        """The first stretch that is too high for too long to be a spike. Every logged point counts."""
        run = logged.where((logged.steps >= self.steps[0]) & (logged.steps <= self.steps[-1]))
        if len(run.steps) < 2:
            return None
        scale = self.scale._replace(center=np.interp(run.steps, self.steps, self.scale.center))
        residuals = np.nan_to_num(scale.residuals(run.values))
        # Single steps are noisier than the means that a baseline may hold.
        own_deviation = np.median(np.abs(np.diff(residuals)))
        limit = max(_LEAST_BURST, self.spike_limit, self.model.plain.limits.max(), 4 * own_deviation)
        in_warm_up = np.interp(run.steps, self.steps, self.where) <= WARM_UP
        limits = np.where(in_warm_up, max(limit, self.warm_up_limit), limit)
        for part in stretches(residuals > limits):
            high = residuals[part]
            if high.sum() - high.max() > _BURST_AREA:
                first, last = run.steps[part][[0, -1]].tolist()
                return Burst(first, last, scale.fraction(high.mean()), scale.fraction(limits[part].min()))
        return None

    def _fall(self, test: int, values: Floats, points: Floats, blocks: Floats) -> Fall:
        """Measured on the values themselves, since residuals are clipped."""
        window = self._rise(self.model.plain, test, blocks)
        departs = min(self._departure(self.model.plain, -points, -blocks), window.last)
        first = max(window.first, departs)
        span = slice(first, window.last + 1)
        usual = self.scale.center[span].mean()
        measured = (values[span].mean() - usual) / (self.scale.size or usual)
        limit = self.scale.fraction(-_SUSPICIOUSLY_LOW * self.model.plain.limits[test])
        return Fall(float(measured), limit, first, window.last, departs)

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

    def _rise(self, tests: Tests, test: int, blocks: Floats) -> Rise:
        inside, model = np.flatnonzero(tests.windows[test]), self.model
        estimate, level = tests.weights[test] @ blocks, model.plain.weights[test] @ blocks
        return Rise(
            self.scale.fraction(estimate if level > 0 else level),
            self.scale.fraction(tests.limits[test]),
            self.scale.fraction(level),
            int(model.starts[inside[0]]),
            int(model.starts[inside[-1]] + model.counts[inside[-1]] - 1),
        )

    def _departure(self, tests: Tests, points: Floats, blocks: Floats) -> int:
        """The first point at which the run leaves the good ones."""
        test = int((tests.weights @ blocks / tests.deviations).argmax())
        jump = self._jump(int(tests.windows[test].argmax()), points)
        level = self.model.plain.weights[test] @ blocks
        # A gradual rise starts before the jump that fits it best.
        block_noise = 3 * np.interp(self.where, self.model.positions, self.model.deviations)
        start = _start_of_stretch(points > np.maximum(block_noise, max(tests.limits.min(), level / 20)), jump)
        # The run may have been far off earlier, in the warm-up too, and come close again since.
        deviations = np.sqrt(_moving_mean(self.point_variances, 2 * _CLEAR_POINTS + 1))
        is_clear = points > np.maximum(_CLEAR_DEVIATIONS * deviations, level / 2)
        for part in stretches(is_clear):
            if part.start < start and part.stop - part.start >= _CLEAR_POINTS:
                return _start_of_stretch(points > np.maximum(2 * deviations, level / 2), part.start)
        return start

    def _jump(self, block: int, points: Floats) -> int:
        """The likeliest start of a jump, within this block and its neighbours."""
        edges = np.append(self.model.starts, len(points))
        start = int(edges[max(block - 1, 0)])
        stop = int(edges[min(block + 2, len(edges) - 1)])
        offset = points[edges[0] : start].mean() if start > edges[0] else 0
        return start + onset(points[start:] - offset, stop - start)


def onset(residuals: Floats, before: int | None = None) -> int:
    """The index, below `before`, at which a rise that lasts to the end most likely starts."""
    totals = np.cumsum(residuals[::-1])[::-1]
    counts = np.arange(len(totals), 0, -1)
    scores = totals / np.sqrt(counts)
    return int(scores[:before].argmax())


def _start_of_stretch(flags: NDArray[np.bool_], index: int) -> int:
    """Where the stretch of true flags that holds `index` starts, or `index` itself if its flag is false."""
    false_before = np.flatnonzero(~flags[: index + 1])
    return min(index, int(false_before[-1]) + 1) if len(false_before) else 0


def _moving_mean(values: Floats, width: int) -> Floats:
    padded = np.pad(values, width // 2, mode="edge")
    return np.convolve(padded, np.full(width, 1 / width), mode="valid").astype(np.float64)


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
