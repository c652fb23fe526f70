"""Long series, which a baseline keeps as means over windows of steps."""

import numpy as np

from samerun.core.series import Floats, Series
from samerun.gating.align import WARM_UP, Paired, progress

# A baseline's window always holds more points than this.
_FEW_POINTS = 5


def windowed(series: Series, window: int) -> Series:
    """The mean of each window of steps, at its last step."""
    if window == 1:
        return series
    window_numbers = (series.steps - 1) // window
    is_last = np.append(np.diff(window_numbers) > 0, True)
    ends = np.flatnonzero(is_last)
    starts = np.append(0, ends[:-1] + 1)
    return Series(series.steps[ends], np.add.reduceat(series.values, starts) / (ends - starts + 1))


def allow_for_sparse_logging(paired: Paired, logged: Series, window: int) -> tuple[Paired, Floats | None]:
    """Make a run with fewer points in a window comparable with the baseline's means.

    Returns the pair, and the variance that each of the run's means has over and above a good run's.
    """
    if window == 1 or len(paired.run.steps) < 2 * _FEW_POINTS:
        return paired, None
    points_per_window = len(logged.steps) / len(windowed(logged, window).steps)
    if points_per_window <= _FEW_POINTS:
        paired = _moved_to_the_middle(paired, logged, window)
    return paired, _extra_variance(paired, window, points_per_window)


def _moved_to_the_middle(paired: Paired, logged: Series, window: int) -> Paired:
    """A full window's mean belongs to its middle step. Move the run's means there, along the baseline's slope."""
    mean_steps = windowed(Series(logged.steps, logged.steps.astype(float)), window)
    middles = paired.run.steps - (window - 1) / 2
    distances = middles - np.interp(paired.run.steps, *mean_steps)
    slopes = np.gradient(paired.band.center, paired.band.steps)
    return paired._replace(moved=paired.moved + slopes * distances)


def _extra_variance(paired: Paired, window: int, points_per_window: float) -> Floats:
    """As measured in the run, but no more than averaging fewer points explains."""
    band = paired.band
    size = np.abs(band.center) + 0.1 * np.abs(band.center).mean() + 1e-300
    counted = progress(band.steps) > WARM_UP
    between_runs = _white_variance(((band.values - band.center) / size)[:, counted])
    measured = _white_variance(((paired.moved - band.center) / size)[counted]) - between_runs
    # Batch noise that all good runs share is in their curves, though not in their differences.
    curvature = np.diff(band.values, 2) / size[1:-1]
    within_runs = np.mean(curvature[:, counted[1:-1]] ** 2) / 6
    explained = within_runs * (window / points_per_window - 1)
    variance: Floats = max(min(measured, explained), 0) * size**2
    return variance


def _white_variance(values: Floats) -> float:
    """The variance of the noise that is independent from point to point."""
    return float(np.mean(np.diff(values) ** 2) / 2)
