"""The matrix: a row for each save, a column for each load."""

from typing import Any

from samerun.core.report import Report
from samerun.render.text import table

_LABELS = {"pass": "ok", "fail": "FAIL", "inconclusive": "?", "skipped": "-", "not_run": "not run"}


def body(report: Report, verbose: bool) -> list[str]:
    if "cells" not in report.details:
        return []
    rows = {save: [f"save {save}"] for save in report.saves}
    for cell in report.cells:
        rows[cell["save"]].append(_label(cell, verbose))
    return table([["", *(f"load {load}" for load in report.loads)], *rows.values()])


def _label(cell: dict[str, Any], verbose: bool) -> str:
    label = _LABELS[cell["verdict"]]
    causes = cell["causes"] if verbose else cell["causes"][:1]
    if not causes or cell["verdict"] == "skipped":
        return label
    return f"{label} ({', '.join(causes)})"
