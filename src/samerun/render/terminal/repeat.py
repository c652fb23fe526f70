"""What matched between two runs, and the settings that differ. `diff` on traces uses this too."""

from typing import Any

from samerun.core.report import Report
from samerun.render.text import table


def body(report: Report, verbose: bool) -> list[str]:
    lines = []
    for comparison in report.details.get("comparisons", ()):
        lines += matches(comparison, verbose)
    if settings := report.details.get("environment"):
        rows = [[setting["key"], _setting(setting["a"]), _setting(setting["b"])] for setting in settings]
        lines += table([["setting", "A", "B"], *rows])
    return lines + kept(report)


def _setting(value: Any) -> str:
    return "unset" if value is None else str(value)


def matches(comparison: dict[str, Any], verbose: bool) -> list[str]:
    lines = []
    if comparison["same"]:
        step = comparison["departure_step"]
        when = f" (at step {step})" if step else ""
        lines.append(f"same      {', '.join(comparison['same'])}{when}")
    lines += [f"harmless  {sentence}" for sentence in comparison["harmless"]]
    if verbose:
        rows = [[name, ", ".join(map(_span, spans))] for name, spans in comparison["timeline"].items()]
        lines += table(rows)
    return lines


def kept(report: Report) -> list[str]:
    return [f"kept in {report.details['folder']}"] if "folder" in report.details else []


def _span(span: list[Any]) -> str:
    first, last, status = span
    return f"{status} {first}" + (f"-{last}" if last != first else "")
