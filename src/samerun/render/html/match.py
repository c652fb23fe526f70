"""The rules by which B comes from A, and the error by layer."""

import math
from bisect import bisect_right
from typing import Any

from samerun.render.html import layers
from samerun.render.html.charts import finite, number

_MOST_RULES = 1000
_ERRORS = (1e-4, 3e-3, 1e-2, 5e-2)
_INKS = ("same", "heat0", "heat1", "heat2", "heat3", "heat4", "odd")
_ODD = len(_INKS) - 1


def view(report: dict[str, Any]) -> dict[str, Any]:
    faults: dict[str, str] = {}
    for finding in report["findings"]:
        if finding["severity"] == "error":
            faults.update(dict.fromkeys(finding["keys"], finding["cause"]))
    levels, notes = {}, {}
    for entry in report.get("map", ()):
        key = entry["key"]
        if entry["sources"] or key in faults:
            levels[key] = _ODD if key in faults else _level(entry)
            error = f"relative L2 {number(entry['rel_l2'])}" if entry["rel_l2"] else None
            notes[key] = "; ".join(filter(None, [faults.get(key), entry["transform"], error]))
    grids, hidden = layers.grids(levels)
    return {
        "grids": grids,
        "hidden_grids": hidden,
        "inks": _INKS,
        "notes": notes,
        "rules": report.get("rules", [])[:_MOST_RULES],
    }


def _level(entry: dict[str, Any]) -> int:
    if entry["exact"]:
        return 0
    error = finite(entry["rel_l2"])
    return 1 + bisect_right(_ERRORS, math.inf if error is None else error)
