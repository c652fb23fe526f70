"""What a baseline gates, and the smallest regression that it can see."""

from samerun.core.report import Report
from samerun.render.text import table


def body(report: Report, verbose: bool) -> list[str]:
    rows = [["configuration", "series", "gated as", "runs", "points", "smallest regression it can see"]]
    for row in report.sensitivity:
        kind = row["kind"].replace("_", " ")
        rows.append([row["configuration"], row["series"], kind, str(row["runs"]), f"{row['points']:,}", row["text"]])
    if rows[1][0] is None:
        return table([row[1:] for row in rows], right=(2, 3))
    return table(rows, right=(3, 4))
