"""A timeline of steps against state, with the checkpoint, the kill and the first departure."""

from typing import Any

from samerun.render.html.charts import ticks

_LEFT, _RIGHT = 130, 1000
_INKS = {"same": "same", "rounding": "doubt", "differs": "bad"}


def view(report: dict[str, Any]) -> dict[str, Any]:
    return {"timelines": [(comparison, _timeline(comparison)) for comparison in report.get("comparisons", ())]}


def _timeline(comparison: dict[str, Any]) -> dict[str, Any] | None:
    """Step n is the stretch from n to n + 1: a checkpoint or a kill comes at its end, a departure at its start."""
    events = [
        (step + after, ink, text.format(step))
        for field, after, ink, text in (
            ("checkpoint_step", 1, "run", "checkpoint of step {:,}"),
            ("killed_step", 1, "center", "killed after step {:,}"),
            ("departure_step", 0, "bad", "first departure: step {:,}"),
        )
        if (step := comparison.get(field)) is not None
    ]
    stretches = [stretch for row in comparison["timeline"].values() for stretch in row]
    edges: list[int] = [edge for low, high, _ in stretches for edge in (low, high + 1)]
    if not edges:
        return None
    edges += [edge for position, _, _ in events for edge in (max(position - 1, 0), position)]
    first, last = min(edges), max(edges)

    def x(position: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (position - first) / (last - first), 1)

    return {
        "left": _LEFT,
        "right": _RIGHT,
        "events": [(x(position), ink, text) for position, ink, text in events],
        "ticks": [(x(step + 0.5), f"{step:,.0f}") for step in ticks(first, last - 0.5, most=25, finest=1)],
        "rows": {
            name: [
                (x(low), max(round(x(high + 1) - x(low), 1), 2), _INKS[status], f"steps {low:,} to {high:,}: {status}")
                for low, high, status in spans
            ]
            for name, spans in comparison["timeline"].items()
        },
    }
