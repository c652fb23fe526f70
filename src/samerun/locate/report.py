"""`locate`'s report."""

import dataclasses

from samerun.core import words
from samerun.core.report import Finding, Report, blocked
from samerun.locate import coverage, wording
from samerun.locate.attributes import differing_attributes, differing_settings
from samerun.locate.judge import findings_of
from samerun.locate.sides import Sides
from samerun.probe.modules.recording import Record

_PLACES = {
    "weights": "in the weights that they start with",
    "data": "in their data",
    "rng": "in their random numbers",
    "loss": "in the loss",
    "gradients": "in the gradients",
    "hyperparameters": "in the optimizer's settings",
    "update": "in the update",
}


def report_of(sides: Sides, obstacles: list[Finding], *, exact: bool) -> Report:
    """`obstacles` rule out a pass, for reasons that lie outside the recordings."""
    findings = findings_of(sides, exact=exact)
    if _has_nothing_to_pair(sides):
        message = f"most of {sides.b}'s weights are not among {sides.a}'s, so too few modules could be paired"
        findings = [blocked(message, fix="Load the same weights into both. `samerun match` says which are lacking.")]
    elif not any(finding.severity == "error" for finding in findings):
        findings = [*obstacles, *coverage.obstacles(sides), *findings]
    else:
        findings = [*(_with_step(each, findings[0].step) for each in findings), *obstacles]
    attributes = []
    for each in differing_attributes(sides):
        values = {sides.a: each.a, sides.b: each.b}
        attributes.append({"key": each.key, "a": values["A"], "b": values["B"]})
    report = Report(
        check="locate",
        summary="",
        findings=findings,
        covered=coverage.covered(sides),
        not_covered=coverage.not_covered(sides),
        details={"modules": _modules(sides), "attributes": attributes, "environment": differing_settings(sides)},
    )
    report.summary = _summary(report, sides)
    return report


def _with_step(finding: Finding, first: int | None) -> Finding:
    """With its step in the message, unless that is the `first` fault's, which the summary names."""
    if finding.severity != "error" or finding.step == first:
        return finding
    return dataclasses.replace(finding, message=f"{finding.message} This begins at step {finding.step}.")


def _has_nothing_to_pair(sides: Sides) -> bool:
    """True for two unrelated models, whose differences say nothing."""
    first = next(iter(sides.pairings), None)
    return first is not None and first["index"] == 0 and len(first["only_b"]) > int(first["paired"])


def _summary(report: Report, sides: Sides) -> str:
    if report.verdict == "inconclusive":
        return report.findings[0].message
    if report.verdict == "pass":
        how = "to rounding" if any(each["distance"] for each in sides.measures) else "bit for bit"
        return f"the programs agree {how}, in {words.count(len(coverage.compared_modules(sides)), 'module')}"
    first = report.findings[0]
    place = _PLACES.get(first.cause)
    if place is None:
        module = first.details.get("module")
        place = f"in {module or wording.module_name(module, sides)}"
    return f"the programs part at step {first.step}, {place}"


def _modules(sides: Sides) -> list[Record]:
    """For each module's own code, the measure that comes nearest its limit, or passes it furthest."""
    worst: dict[str, dict[str, Record]] = {}
    for each in sides.measures:
        if each["what"] not in ("forward", "backward") or each.get("random"):
            continue
        module = (each.get("origin") or each)["module"]
        if module is not None:
            known = worst.setdefault(module, {})
            if each["what"] not in known or _excess(each) > _excess(known[each["what"]]):
                known[each["what"]] = each
    records = []
    for module, known in worst.items():
        paths = {sides.a: sides.partners.get(module), sides.b: module}
        record: Record = {"module": paths["B"], "module_a": paths["A"]}
        for prefix, what in (("", "forward"), ("backward_", "backward")):
            measure = known.get(what, {})
            record |= {f"{prefix}distance": measure.get("distance"), f"{prefix}limit": measure.get("limit")}
        records.append(record)
    return records


def _excess(measure: Record) -> float:
    if not measure["limit"]:
        return float("inf") if measure["distance"] else -1
    return float(measure["distance"] / measure["limit"])
