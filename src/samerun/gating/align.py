"""Putting runs side by side, when they differ in length or are logged at other steps."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun.core.series import Floats, Series, Steps

WARM_UP = 0.1


class Band(NamedTuple):
    """Good runs at the steps that all of them span, a row a run."""

    steps: Steps
    values: Floats

    @property
    def center(self) -> Floats:
        # Unlike a plain mean, this is exact where the runs agree.
        center: Floats = self.values[0] + (self.values - self.values[0]).mean(axis=0)
        return center


class Paired(NamedTuple):
    """A band and a run, point for point."""

    band: Band
    run: Series
    """The run's nearest points, as logged."""
    moved: Floats
    """The run's values, moved along the band's center to the band's steps."""
    alignment_error: Floats
    """The likely error of each moved value. Zero where the steps agree."""


def band_of(runs: list[Series]) -> Band | None:
    """The runs at common steps, interpolated where they share too few. None if they do not overlap."""
    if all(np.array_equal(run.steps, runs[0].steps) for run in runs):
        return Band(runs[0].steps, np.array([run.values for run in runs]))
    start = max(run.steps[0] for run in runs)
    end = min(run.end for run in runs)
    if start > end:
        return None
    inside = [run.steps[(run.steps >= start) & (run.steps <= end)] for run in runs]
    sparsest = min((steps for steps in inside if len(steps)), key=len)
    shared = functools.reduce(np.intersect1d, inside)
    last_but_one = sparsest[max(len(sparsest) - 2, 0)]
    enough_shared = 2 * len(shared) >= len(sparsest) and shared[-1] >= last_but_one
    steps = shared if enough_shared else sparsest
    return Band(steps, np.array([np.interp(steps, *run) for run in runs]))


def pair(band: Band, run: Series) -> Paired | None:
    """Match the points of the band and the run that are nearest each other. None if the run lies outside the band."""
    if np.array_equal(band.steps, run.steps):
        return Paired(band, run, run.values, np.zeros(len(run.steps)))
    reach = typical_gap(band.steps) // 4
    run = run.where((run.steps >= band.steps[0] - reach) & (run.steps <= band.steps[-1] + reach))
    if not len(run.steps):
        return None
    to_band, to_run = _nearest(band.steps, run.steps), _nearest(run.steps, band.steps)
    mutual = to_run[to_band] == np.arange(len(run.steps))
    agree = band.steps[to_band] == run.steps
    # Points at the same steps need no interpolation, so only they are used if they are the majority and reach the end.
    if 2 * agree.sum() >= mutual.sum() and agree[mutual][-2:].any():
        mutual = agree
    run = run.where(mutual)
    at = to_band[mutual]
    center = band.center
    moved = run.values + (center[at] - np.interp(run.steps, band.steps, center))
    alignment_error = np.where(agree[mutual], 0, _roughness(band.steps, center)[at])
    return Paired(Band(band.steps[at], band.values[:, at]), run, moved, alignment_error)


def _nearest(steps: Steps, wanted: Steps) -> Steps:
    return np.searchsorted((steps[:-1] + steps[1:]) / 2, wanted)


def _roughness(steps: Steps, values: Floats) -> Floats:
    """How far each point lies from the line between its neighbours."""
    if len(steps) < 3:
        return np.full(len(steps), np.ptp(values))
    share = (steps[1:-1] - steps[:-2]) / (steps[2:] - steps[:-2])
    on_line = values[:-2] + share * (values[2:] - values[:-2])
    return np.pad(values[1:-1] - on_line, 1, mode="edge")


def stretches(flags: NDArray[np.bool_]) -> list[slice]:
    """Each stretch of consecutive true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def typical_gap(steps: Steps) -> int:
    return int(np.median(np.diff(steps))) if len(steps) > 1 else 0


def progress(steps: Steps) -> Floats:
    """Each step as a fraction of the run. A run that starts far from step 0 counts from its own start."""
    if len(steps) == 1:
        return np.ones(1)
    origin = 0 if 0 <= steps[0] <= 0.6 * steps[-1] else steps[0] - (steps[1] - steps[0])
    fractions: Floats = (steps - origin) / (steps[-1] - origin)
    return fractions
