"""What `latest` says on standard error; standard output holds the path alone."""

from samerun.core.report import Report
from samerun.render.text import printable


def notes(report: Report) -> list[str]:
    lines = []
    for finding in report.findings:
        lines.append(("warning: " if finding.cause == "unsealed" else "") + finding.message)
        if finding.fix and not report:
            lines.append(f"fix: {finding.fix}")
    if not report and report.summary not in lines:
        lines.append(report.summary)
    return [f"samerun latest: {printable(line)}" for line in lines]


def body(report: Report, verbose: bool) -> list[str]:
    return [report.path] if report.details.get("path") else []
