"""Which tensors differ, and where in them."""

import math
from bisect import bisect_left
from typing import Any

from samerun.render.html import layers
from samerun.render.html.charts import finite
from samerun.render.html.pictures import picture

_MOST_ROWS = 3000
_HEATS = ("heat0", "heat1", "heat2", "heat3", "heat4")
_INKS = ("same", *_HEATS, "odd")
_ODD = len(_INKS) - 1
_ODD_CAUSES = ("shape", "dtype", "nonfinite")


def view(report: dict[str, Any]) -> dict[str, Any]:
    tensors = sorted(report.get("tensors", ()), key=_distance, reverse=True)
    levels = dict.fromkeys(report.get("equal", ()), 0)
    notes = dict.fromkeys(levels, "equal")
    for finding in report["findings"]:
        if finding["cause"] in ("only_a", "only_b", "unreadable"):
            levels.update(dict.fromkeys(finding["keys"], _ODD))
            notes.update(dict.fromkeys(finding["keys"], finding["cause"]))
    bounds = _bounds([_distance(tensor) for tensor in tensors if tensor["cause"] not in _ODD_CAUSES])
    first_heat = _ODD - len(bounds)
    for tensor in tensors:
        is_odd = tensor["cause"] in _ODD_CAUSES
        levels[tensor["key"]] = _ODD if is_odd else first_heat + bisect_left(bounds, _distance(tensor))
        notes[tensor["key"]] = f"{tensor['cause']}: {tensor['explanation']}"
    grids, hidden = layers.grids(levels)
    maps = [_map(tensor) for tensor in tensors if "map" in tensor]
    distances = [finite(layer["rel_l2"]) or 0 for layer in report.get("layers", ())]
    return {
        "grids": grids,
        "hidden_grids": hidden,
        "inks": _INKS,
        "heats": [(ink, _label(bound)) for ink, bound in zip(_INKS[first_heat:_ODD], bounds, strict=True)],
        "notes": notes,
        "layer_bars": [100 * distance / (max(distances) or 1) for distance in distances[:_MOST_ROWS]],
        "rows": tensors[:_MOST_ROWS],
        "anchors": {tensor["key"]: f"tensor-{i}" for i, tensor in enumerate(tensors[:_MOST_ROWS])},
        # Tensors that differ only in part come first: their pictures tell the most.
        "maps": sorted(maps, key=lambda drawn: drawn["all_over"]),
    }


def _bounds(distances: list[float]) -> list[float]:
    """The largest distance of each colour. Each colour gets about as many tensors, however close the distances lie."""
    ordered = sorted(distances)
    if not ordered:
        return []
    ends = [math.ceil(len(ordered) * (heat + 1) / len(_HEATS)) for heat in range(len(_HEATS))]
    return sorted({ordered[end - 1] for end in ends})


def _label(bound: float) -> str:
    return f"up to {bound:.3g}" if math.isfinite(bound) else "the rest"


def _distance(tensor: dict[str, Any]) -> float:
    distance = finite(tensor["rel_l2"])
    return math.inf if distance is None else distance


def _map(tensor: dict[str, Any]) -> dict[str, Any]:
    counts = tensor["map"]["counts"]
    rows = tensor["shape"][0] if len(tensor["shape"]) > 1 else 1
    # Packed types have no sizes, and nor have the reports of earlier versions.
    sizes = tensor["map"].get("rms", counts)
    png, largest = picture([list(map(finite, row)) for row in sizes])
    return {
        "tensor": tensor,
        "rows": rows,
        "columns": tensor["elements"] // rows,
        "png": png,
        "largest": largest if "rms" in tensor["map"] else None,
        "all_over": all(map(all, counts)),
    }
