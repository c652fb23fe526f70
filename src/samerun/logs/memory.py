"""Series given by name, in memory or as the JSON that `samerun metrics` prints."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from samerun.core.errors import UsageError
from samerun.core.series import Run, match_name
from samerun.logs import limits
from samerun.logs.points import build_run, step_name, whole_steps
from samerun.logs.reading import Reading


def read(
    given: Mapping[Any, Any], reading: Reading, location: str = "the run in memory", format: str = "memory"
) -> Run:
    """Each value is [[step, value], ...], {step: value}, or plain values, whose steps are under "step" or counted."""
    limits.SERIES.check(len(given), location)
    arrays = {str(name): _array(str(name), points, location) for name, points in given.items()}
    plain = [name for name, array in arrays.items() if array.ndim == 1]
    # A baseline's stored --step may be of another kind of log.
    step = (reading.step and match_name(reading.step, plain)) or step_name(plain, None, location)
    counted = arrays.pop(step) if step else None
    logged = {}
    for name, array in arrays.items():
        if array.ndim == 2:
            steps, values = array.T
        elif counted is None:
            steps, values = np.arange(1, len(array) + 1), array
        elif len(counted) == len(array):
            steps, values = counted, array
        else:
            raise UsageError(f"{name!r} has {len(array)} values, and {step!r} has {len(counted)}", file=location)
        logged[name] = whole_steps(steps, name, location), values
    return build_run(location, format, logged)


def _array(name: str, points: Any, location: str) -> Any:
    try:
        array = np.array(list(points.items()) if isinstance(points, Mapping) else points, np.float64)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        array = None
    if array is None or not (array.ndim == 1 or array.shape[1:] == (2,)):
        raise UsageError(f"{name!r} is neither [[step, value], ...] nor a list of numbers", file=location)
    return array
