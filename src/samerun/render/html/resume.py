"""A timeline of steps against state, with the checkpoint, the kill and the first departure."""

from typing import Any

from samerun.render.html.charts import ticks

_LEFT, _RIGHT = 130, 1000
_INKS = {"same": "same", "rounding": "doubt", "differs": "bad"}
# Each event's field, how far past its step it lies, its colour and its label.
_EVENTS = (
    ("checkpoint_step", 1, "run", "checkpoint of step {:,}"),
    ("killed_step", 1, "center", "killed after step {:,}"),
    ("departure_step", 0, "bad", "first departure: step {:,}"),
)


def view(report: dict[str, Any]) -> dict[str, Any]:
    return {"timelines": [(comparison, _timeline(comparison)) for comparison in report.get("comparisons", ())]}


def _timeline(comparison: dict[str, Any]) -> dict[str, Any] | None:
    """Step n is the stretch from n to n + 1: a checkpoint or a kill comes at its end, a departure at its start."""
    edges: list[int] = []
    for spans in comparison["timeline"].values():
        for low, high, _ in spans:
            edges += [low, high + 1]
    if not edges:
        return None
    events = []
    for field, after, ink, label in _EVENTS:
        step = comparison.get(field)
        if step is not None:
            position = step + after
            events.append((position, ink, label.format(step)))
            edges += [max(position - 1, 0), position]
    first, last = min(edges), max(edges)

    def x(position: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (position - first) / (last - first), 1)

    def bar(span: list[Any]) -> tuple[float, float, str, str]:
        low, high, status = span
        width = max(round(x(high + 1) - x(low), 1), 2)
        return x(low), width, _INKS[status], f"steps {low:,} to {high:,}: {status}"

    return {
        "left": _LEFT,
        "right": _RIGHT,
        "events": [(x(position), ink, text) for position, ink, text in events],
        "ticks": [(x(step + 0.5), f"{step:,.0f}") for step in ticks(first, last - 0.5, most=25, finest=1)],
        "rows": {name: list(map(bar, spans)) for name, spans in comparison["timeline"].items()},
    }
