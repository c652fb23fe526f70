"""Each module's distance against its limit, and where in the first bad tensors the difference lies."""

import math
from typing import Any

from samerun.render.html.charts import finite
from samerun.render.html.pictures import picture

_MOST_ROWS = 3000
_DECADES = 9  # A bar runs from 1e-9 to 1.


def view(report: dict[str, Any]) -> dict[str, Any]:
    rows = []
    for module in report.get("modules", [])[:_MOST_ROWS]:
        bars = [_bar(module[f"{way}distance"], module[f"{way}limit"]) for way in ("", "backward_")]
        rows.append({**module, "bars": bars})
    tensors = []
    for finding in report["findings"]:
        if "tensor" in finding:
            png, largest = picture([list(map(finite, row)) for row in finding["tensor"]["picture"]])
            tensors.append({**finding["tensor"], "png": png, "largest": largest})
    return {"rows": rows, "tensors": tensors}


def _bar(distance: float | str | None, limit: float | None) -> dict[str, Any] | None:
    if distance is None or limit is None:
        return None
    size = float(distance)
    return {"length": _place(size), "limit": _place(limit), "ink": "run" if size <= limit else "bad"}


def _place(size: float) -> float:
    """Where a size lies on the logarithmic bar, in percent of its length."""
    if not size:
        return 0
    share = 1 + math.log10(size) / _DECADES
    return round(100 * min(max(share, 0), 1), 1)
