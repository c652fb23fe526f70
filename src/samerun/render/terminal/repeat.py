"""What matched between two runs, and the settings that differ. `diff` on traces uses this too."""

from typing import Any

from samerun.core.report import Report
from samerun.render.text import table


def body(report: Report, verbose: bool) -> list[str]:
    lines = [line for comparison in report.details.get("comparisons", ()) for line in matches(comparison, verbose)]
    if settings := report.details.get("environment"):
        rows = [
            [str(setting[side]) if setting[side] is not None else "unset" for side in ("key", "a", "b")]
            for setting in settings
        ]
        lines += table([["setting", "A", "B"], *rows])
    return lines + kept(report)


def matches(comparison: dict[str, Any], verbose: bool) -> list[str]:
    lines = []
    if comparison["same"]:
        step = comparison["departure_step"]
        lines.append(f"same      {', '.join(comparison['same'])}{f' (at step {step})' if step else ''}")
    lines += [f"harmless  {sentence}" for sentence in comparison["harmless"]]
    if verbose:
        spans = [[row, ", ".join(map(_span, spans))] for row, spans in comparison["timeline"].items()]
        lines += table(spans)
    return lines


def kept(report: Report) -> list[str]:
    return [f"kept in {report.details['folder']}"] if "folder" in report.details else []


def _span(span: list[Any]) -> str:
    first, last, status = span
    return f"{status} {first}" + (f"-{last}" if last != first else "")
