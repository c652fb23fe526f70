import pytest

from samerun.core.report import Finding, Report, blocked

ERROR = Finding(cause="changed", message="")
WARNING = Finding(cause="rounding", message="", severity="warning")


@pytest.mark.parametrize(
    ("findings", "covered", "verdict", "status"),
    [
        ([], ["all"], "pass", 0),
        ([WARNING], ["all"], "pass", 0),
        ([WARNING, ERROR], ["all"], "fail", 1),
        ([blocked(""), ERROR], ["some"], "fail", 1),
        ([blocked("")], ["some"], "inconclusive", 2),
        ([], [], "inconclusive", 2),
    ],
)
def test_the_verdict_follows_from_the_findings(findings, covered, verdict, status):
    report = Report(check="diff", summary="", findings=findings, covered=covered)
    assert (report.verdict, report.exit_code, bool(report)) == (verdict, status, status == 0)


def test_json_is_strict():
    report = Report(check="diff", summary="", details={"figures": (float("nan"), float("-inf"), 1.5)})
    assert report.to_dict()["figures"] == ["nan", "-inf", 1.5]
