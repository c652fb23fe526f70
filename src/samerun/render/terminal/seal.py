"""Where the seal lies, and the digest to pin."""

from samerun.core.report import Report
from samerun.render.text import table


def body(report: Report, verbose: bool) -> list[str]:
    return table([("seal", report.seal), ("root", report.root)]) if "root" in report.details else []
