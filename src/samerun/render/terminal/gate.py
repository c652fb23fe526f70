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
        return table([row[1:] for row in rows], right=(2, 3)) if report.measures else []
    for entry in report.configurations:
        if entry["verdict"] == "inconclusive":
            rows.append([entry["name"], "", "could not be judged", "", "", "INCONCLUSIVE"])
    return table(rows, right=(3, 4))
