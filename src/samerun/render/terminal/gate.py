"""Each measured value beside its limit."""

from samerun.core.report import Report
from samerun.render.text import table


def body(report: Report, verbose: bool) -> list[str]:
    rows = [["configuration", "series", "rule", "measured", "limit", ""]]
    for measure in report.measures:
        verdict = "pass" if measure["verdict"] == "pass" else "FAIL"
        text = measure["text"]
        rows.append(
            [measure["configuration"], measure["series"], measure["rule"], text["measured"], text["limit"], verdict]
        )
    if "configurations" not in report.details:
        return table([row[1:] for row in rows], right=(2, 3)) if rows[1:] else []
    unjudged = [entry["name"] for entry in report.configurations if entry["verdict"] == "inconclusive"]
    return table(rows + [[name, "", "could not be judged", "", "", "INCONCLUSIVE"] for name in unjudged], right=(3, 4))
