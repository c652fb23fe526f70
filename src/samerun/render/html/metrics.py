"""Each series as a curve."""

import math
from operator import itemgetter
from typing import Any

from samerun.render.html.charts import Plot, finite

_MOST_SERIES = 60
_BUCKETS = 400


def view(report: dict[str, Any]) -> dict[str, Any]:
    series = [(name, points) for name, points in report["series"].items() if points]
    curves = []
    for name, points in series[:_MOST_SERIES]:
        steps, values = zip(*_thinned(points), strict=True)
        curves.append({"name": name, "plot": Plot(steps, values), "steps": steps, "drawn": values})
    return {"curves": curves, "hidden": len(series[_MOST_SERIES:])}


def _thinned(points: list[Any]) -> list[Any]:
    """Each stretch keeps its lowest, its highest and one that is not finite, so that no spike is lost."""
    kept: list[Any] = []
    size = math.ceil(len(points) / _BUCKETS)
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        numbers = [point for point in stretch if finite(point[1]) is not None]
        others = [point for point in stretch if finite(point[1]) is None]
        numbers.sort(key=itemgetter(1))
        extremes = [numbers[0], numbers[-1]] if len(numbers) > 1 else numbers
        kept += sorted(extremes + others[:1], key=itemgetter(0))
    return kept
