"""A log's series as a table with sparklines."""

import math
import sys

from samerun.core.report import Report
from samerun.render.text import left_out, table

_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.,-=+*#"
_WIDTH = 24
_MOST_ROWS = 60


def body(report: Report, verbose: bool) -> list[str]:
    series = list(report.series.items())
    shown = series if verbose else series[:_MOST_ROWS]
    rows = [["series", "points", "steps", "first", "last", "min", "max", ""]]
    for name, points in shown:
        values = [value for _, value in points]
        finite = [value for value in values if math.isfinite(value)] or [math.nan]
        first, last = points[0][0], points[-1][0]
        figures = [f"{value:.6g}" for value in (values[0], values[-1], min(finite), max(finite))]
        steps = f"{first:,}" if first == last else f"{first:,} to {last:,}"
        rows.append([name, f"{len(points):,}", steps, *figures, _sparkline(values)])
    return table(rows, right=range(1, 7)) + left_out(len(series) - len(shown), "more series", "more series")


def _half_mean(values: list[float]) -> float:
    """Half the mean, so that neither the sum nor the distance between two of them overflows."""
    return sum(value / len(values) / 2 for value in values)


def _sparkline(values: list[float]) -> str:
    """A stretch with a value that is not finite shows as "!"."""
    bars = _BARS if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN_BARS
    width = min(_WIDTH, len(values))
    stretches = [values[len(values) * i // width : len(values) * (i + 1) // width] for i in range(width)]
    means = list(map(_half_mean, stretches))
    finite = [mean for mean in means if math.isfinite(mean)] or [0.0]
    low, high = min(finite), max(finite)
    span = math.inf if math.isclose(low, high) else high - low  # or a constant's means would differ by rounding
    line = ""
    for mean in means:
        line += bars[round((mean - low) / span * (len(bars) - 1))] if math.isfinite(mean) else "!"
    return line
