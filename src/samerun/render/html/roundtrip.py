"""The matrix of layouts: saved in one, loaded in another."""

from typing import Any

_MOST_ROWS = 3000


def view(report: dict[str, Any]) -> dict[str, Any]:
    cells = {(cell["save"], cell["load"]): cell for cell in report.get("cells", ())}
    return {"cells": cells, "rows": report.get("tensors", [])[:_MOST_ROWS]}
