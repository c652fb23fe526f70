"""Limits for a loss, learnt from how good runs differ. docs/gate.md gives the method.

Everything here is a residual: a run's relative distance from the good runs' mean.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samerun.core.series import Floats, Steps
from samerun.gating.align import WARM_UP


class Tuning(NamedTuple):
    """The constants that were chosen on real runs. The benchmark cross-validates them."""

    blocks: int = 14
    trust: float = 0.5
    """The power of a shape's likelihood: real noise fits no shape exactly."""
    freedom: float = 0.25
    """The share of the nominal degrees of freedom that is claimed: real noise has heavy tails."""
    least_limit: float = 8e-4


TUNING = Tuning()

# Each shape of noise: how fast the wandering part decays, its memory, then the sizes of white noise and of an offset.
_DECAYS = (0, 1, 2, 3)
_MEMORIES = (0.03, 0.3, 3)
_WHITE_NOISES = (0.1, 0.3, 1, 3, 10, 30)
_OFFSETS = (0.1, 0.3, 1, 3, 10)
_SHAPES = np.array(list(itertools.product(_DECAYS, _MEMORIES, _WHITE_NOISES, _OFFSETS)))
_BEST_SHAPES = 60
# Shares of alpha: a rise from the start, from half-way, and from any other block; plain means of the two halves.
_FROM_START, _FROM_HALF, _FROM_OTHER, _SECOND_HALF, _FIRST_HALF = 0.12, 0.4, 0.28, 0.17, 0.03


class Tests(NamedTuple):
    """One row for each test, which estimates the rise within a window of blocks."""

    windows: Floats
    weights: Floats
    deviations: Floats
    limits: Floats


@dataclass(frozen=True)
class NoiseModel:
    starts: Steps
    """The first point of each block. Earlier points are warm-up."""
    counts: Steps
    positions: Floats
    deviations: Floats
    gls: Tests
    """Generalised least squares: what comes before a window predicts the run's own offset within it."""
    plain: Tests
    """The same windows' plain means, for a run that the noise does not describe."""

    def blocks(self, residuals: Floats) -> Floats:
        means: Floats = np.add.reduceat(residuals, self.starts, axis=-1) / self.counts
        return means

    def smallest_rise(self) -> float:
        """The rise from half-way on that is found nine times in ten."""
        response = self.gls.weights @ (self.positions >= 0.5)
        needed = self.gls.limits + 1.3 * self.gls.deviations
        gls = (needed[response > 0] / response[response > 0]).min()
        # The run must also end up above the good runs, wherever it started.
        return float(max(gls, 1.6 * self.plain.deviations[len(self.positions)]))


def fit(
    progress: Floats, residuals: Floats, alpha: float, tuning: Tuning = TUNING, extra_variance: Floats | None = None
) -> NoiseModel:
    """Learn the noise and its limits. `residuals` has a row for each of two or more good runs.

    `extra_variance` is white noise that the run under test has at each point, and the good runs have not.
    """
    first = int(np.searchsorted(progress, WARM_UP, side="right"))
    numbers = np.minimum((progress[first:] * tuning.blocks).astype(int), tuning.blocks - 1)
    starts = first + np.flatnonzero(np.diff(numbers, prepend=-1))
    counts = np.diff(starts, append=len(progress))
    positions = np.add.reduceat(progress, starts) / counts
    blocks = np.add.reduceat(residuals, starts, axis=1) / counts
    runs, size = blocks.shape

    shapes, inverses, log_determinants = _shapes(positions.tobytes(), counts.tobytes())
    scatter = blocks.T @ blocks + 1e-24 * np.eye(size)
    misfit = np.maximum(inverses @ scatter.ravel(), 1e-300)
    nominal = (runs - 1) * size
    evidence = -tuning.trust / 2 * ((runs - 1) * log_determinants + nominal * np.log(misfit))
    best = np.argsort(-evidence)[:_BEST_SHAPES]
    posterior = np.exp(evidence[best] - evidence[best[0]])
    posterior /= posterior.sum()
    covariances = shapes[best] * ((1 + 1 / runs) * misfit[best] / nominal)[:, None]
    if extra_variance is not None:
        covariances += np.diag(np.add.reduceat(extra_variance, starts) / counts**2).ravel()
    covariance = (posterior @ covariances).reshape(size, size)

    windows, shares = _windows(positions)
    plain = windows / windows.sum(axis=1, keepdims=True)
    gls = np.linalg.solve(covariance, windows.T).T
    gls /= (gls * windows).sum(axis=1, keepdims=True)
    gls[size:] = plain[size:]
    freedom = max(tuning.freedom * nominal, runs - 1)

    def tests(weights: Floats) -> Tests:
        outer_products = weights[:, :, None] * weights[:, None, :]
        variances = covariances @ outer_products.reshape(len(weights), -1).T
        limits = _quantiles(posterior, variances, freedom, alpha * shares)
        return Tests(windows, weights, np.sqrt(posterior @ variances), np.maximum(limits, tuning.least_limit))

    return NoiseModel(starts, counts, positions, np.sqrt(covariance.diagonal()), tests(gls), tests(plain))


@functools.lru_cache(maxsize=16)
def _shapes(positions: bytes, counts: bytes) -> tuple[Floats, Floats, Floats]:
    """Each shape's covariance and its inverse, flattened, and its log determinant."""
    at, points = np.frombuffer(positions), np.frombuffer(counts, np.int64)
    decay, memory, white, offset = _SHAPES.T[:, :, None, None]
    wandering = np.outer(at, at) ** -decay * np.exp(-np.abs(at[:, None] - at) / memory)
    shapes = wandering + white**2 * np.diag(points.mean() / points) + offset**2
    inverses = np.linalg.inv(shapes)
    log_determinants = np.linalg.slogdet(shapes)[1]
    return shapes.reshape(len(shapes), -1), inverses.reshape(len(shapes), -1), log_determinants


def _windows(positions: Floats) -> tuple[Floats, Floats]:
    """One window from each block to the end, then the halves; and each one's share of alpha."""
    size, half = len(positions), int(np.searchsorted(positions, 0.5))
    onward = np.triu(np.ones((size, size)))
    shares = np.full(size, _FROM_OTHER / size)
    shares[0] += _FROM_START
    shares[half] += _FROM_HALF
    halves = [onward[half], 1 - onward[half]] if half else [onward[half]]
    return np.vstack([onward, *halves]), np.append(shares, [_SECOND_HALF, _FIRST_HALF][: len(halves)])


def _quantiles(posterior: Floats, variances: Floats, freedom: float, tails: Floats) -> Floats:
    """For each column, the upper quantile of a mixture of Student's t distributions."""
    from scipy.special import stdtr, stdtrit

    deviations, wanted = np.sqrt(variances), -stdtrit(freedom, tails)
    limits: Floats = wanted * np.sqrt(posterior @ variances)
    for _ in range(4):
        reached = -stdtrit(freedom, posterior @ stdtr(freedom, -limits / deviations))
        limits = limits * wanted / reached
    return limits
