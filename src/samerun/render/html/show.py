"""A table of the tensors, with whichever columns the options added."""

from typing import Any

_MOST_ROWS = 3000


def view(report: dict[str, Any]) -> dict[str, Any]:
    rows = report.get("tensors", [])[:_MOST_ROWS]
    present = {field for row in rows for field in row}
    numbers = [field for field in ("bytes", "min", "max", "nan", "inf") if field in present]
    digests = [field for field in ("sha256", "fingerprint") if field in present]
    return {"rows": rows, "numbers": numbers, "digests": digests, "headings": [f">{n}" for n in numbers] + digests}
