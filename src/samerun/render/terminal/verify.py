"""With --verbose, what was checked of each file."""

from samerun.core import words
from samerun.core.report import Report
from samerun.render.text import table


def body(report: Report, verbose: bool) -> list[str]:
    if not verbose or "files" not in report.details:
        return []
    rows = [("file", "status", "size", "checked", "against")]
    for file in report.files:
        sizes = words.size(file["size"]), words.size(file["checked"])
        rows.append((file["name"], file["status"], *sizes, file["by"] or ""))
    seal = [*table([("seal", report.seal), ("root", report.root)]), ""] if report.seal else []
    return seal + table(rows, right=(2, 3))
