"""A table of the tensors, with whichever columns the options added."""

from typing import Any

_MOST_ROWS = 3000


def view(report: dict[str, Any]) -> dict[str, Any]:
    rows = report.get("tensors", [])[:_MOST_ROWS]
    present: set[str] = set().union(*rows)
    numbers = [field for field in ("bytes", "min", "max", "nan", "inf") if field in present]
    digests = [field for field in ("sha256", "fingerprint") if field in present]
    headings = [f">{field}" for field in numbers] + digests
    return {"rows": rows, "numbers": numbers, "digests": digests, "headings": headings}
