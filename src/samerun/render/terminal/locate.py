"""How many modules agree, and the versions and settings that differ."""

from typing import Any

from samerun.core import words
from samerun.core.report import Report
from samerun.render.terminal import repeat
from samerun.render.text import table


def body(report: Report, verbose: bool) -> list[str]:
    modules = report.details.get("modules", [])
    agreeing = sum(map(_agrees, modules))
    lines = []
    if report.verdict == "fail" and agreeing:
        other = "the other" if agreeing < len(modules) else "all"
        lines.append(f"{other} {words.count(agreeing, 'module agrees', 'modules agree')} to rounding")
    if verbose and modules:
        fields = ("distance", "limit", "backward_distance", "backward_limit")
        rows = [["module", "forward", "limit", "backward", "limit"]]
        for module in modules:
            figures = [_number(module[field]) for field in fields]
            rows.append([module["module"] or "(the model)", *figures])
        lines += table(rows, right=range(1, 5))
    return lines + repeat.body(report, verbose)


def _agrees(module: dict[str, Any]) -> bool:
    return all((module[f"{way}distance"] or 0) <= (module[f"{way}limit"] or 0) for way in ("", "backward_"))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"
