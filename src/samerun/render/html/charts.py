"""The geometry of a chart of values against steps. The templates draw it."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

WIDTH, HEIGHT = 560, 230
LEFT, RIGHT, TOP, BOTTOM = 62, 540, 16, 206
_LARGEST = 1e300  # so that the distance between two values is finite


def number(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def finite(value: float | str | None) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else None


def ticks(low: float, high: float, most: int = 6, finest: float = 0) -> list[float]:
    """Round numbers between two different values."""
    rough = max((high - low) / most, finest, 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _margin(low: float, high: float) -> float:
    """The space to leave above and below the values. It is never 0, even for a constant."""
    if high > low:
        return max((high - low) / 20, abs(high) * 1e-9)
    return abs(high) / 100 or 1.0


class Plot:
    """Values are as JSON gives them: those that are not finite are strings, and break a line."""

    def __init__(self, steps: Sequence[float], values: Iterable[float | str | None], unit: str = "") -> None:
        numbers = [value for value in map(finite, values) if value is not None]
        low, high = min(numbers, default=0.0), max(numbers, default=0.0)
        margin = _margin(low, high)
        self._low, self._high, self._unit = low - margin, high + margin, unit
        first, last = min(steps, default=0), max(steps, default=0)
        self._first, self._last = (first, last) if first < last else (first - 1, last + 1)

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - self._first) / (self._last - self._first), 1)

    def y(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low or 1)
        return round(BOTTOM - (BOTTOM - TOP) * min(max(share, 0), 1), 1)

    def x_ticks(self) -> list[tuple[float, str]]:
        return [(self.x(step), f"{step:,.0f}") for step in ticks(self._first, self._last, finest=1)]

    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(value), f"{value:,.8g}{self._unit}") for value in ticks(self._low, self._high)]

    def line(self, steps: Sequence[float], values: Sequence[float | str | None]) -> str:
        runs = groupby(self._points(steps, values), lambda point: point is not None)
        return "".join("M" + " ".join(filter(None, run)) + "h0" for drawn, run in runs if drawn)

    def dots(self, steps: Sequence[float], values: Sequence[float | str | None]) -> str:
        return "".join(f"M{point}h0" for point in self._points(steps, values) if point)

    def band(self, steps: Sequence[float], low: Sequence[float | str], high: Sequence[float | str]) -> str:
        edge = list(filter(None, self._points(steps, low) + self._points(steps, high)[::-1]))
        return f"M{' '.join(edge)}z" if edge else ""

    def nonfinite(self, steps: Sequence[float], values: Sequence[float | str | None]) -> list[int]:
        pairs = zip(steps, values, strict=True)
        return sorted({round(self.x(step)) for step, value in pairs if value is not None and finite(value) is None})

    def _points(self, steps: Sequence[float], values: Sequence[float | str | None]) -> list[str | None]:
        pairs = zip(steps, map(finite, values), strict=True)
        return [None if value is None else f"{self.x(step)},{self.y(value)}" for step, value in pairs]
