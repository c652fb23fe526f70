"""The run's curves over the baseline's band."""

from itertools import chain
from typing import Any

from samerun.render.html.charts import Plot, finite

_MOST_CURVES = 60


def view(report: dict[str, Any]) -> dict[str, Any]:
    curves = sorted(report.get("curves", ()), key=lambda curve: curve["verdict"] == "pass")
    return {"panels": [_panel(curve) for curve in curves[:_MOST_CURVES]], "hidden": len(curves[_MOST_CURVES:])}


def _panel(curve: dict[str, Any]) -> dict[str, Any]:
    """The band is thin beside the fall of a loss, so a second chart shows distances from the band's middle."""
    lines = {name: curve[name] for name in ("run", "center", "low", "high")}
    shares = {name: list(map(_percent, values, curve["center"])) for name, values in lines.items()}
    charts = []
    for drawn, unit, title in ((lines, "", "As logged"), (shares, "%", "Distance from the baseline's mean")):
        plot = Plot(curve["steps"], chain.from_iterable(drawn.values()), unit)
        charts.append((plot, drawn, title))
    return {"curve": curve, "charts": charts}


def _percent(value: float | str, center: float | str) -> float | str | None:
    number, middle = finite(value), finite(center)
    if number is None:
        return value
    return 100 * (number - middle) / abs(middle) if middle else None
