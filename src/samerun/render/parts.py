"""What every kind of output says of a report, so that they all say the same."""

import json
import re
from dataclasses import replace

from samerun.core import words
from samerun.core.report import Finding, Report

SIGNATURE = "<!-- samerun report -->"
"""Near the start of each report file, so that we know which files are ours to replace."""


def is_listing(report: Report) -> bool:
    """True for a check that only describes, where "PASS" would promise more than was checked."""
    return report.check in ("show", "metrics") and report.verdict == "pass"


def own_details(report: Report) -> bool:
    """True if the report has fields of its own. A check that stopped early has none."""
    return bool(report.details.keys() - {"config"})


def listed(report: Report, verbose: bool = False) -> list[Finding]:
    """The findings that say more than the summary does."""
    findings = [f for f in report.findings if f.message != report.summary or f.fix or f.details.get("log")]
    return findings if verbose else _once_for_all_layers(findings)


def _once_for_all_layers(findings: list[Finding]) -> list[Finding]:
    """Faults in the code of one module of several layers become one, so that they crowd out no other."""
    groups: dict[object, list[Finding]] = {}
    for position, finding in enumerate(findings):
        module = finding.details.get("module")
        group: object = position
        if module and finding.severity == "error" and finding.cause in ("forward", "backward"):
            group = finding.cause, finding.step, finding.rank, words.INDEX.sub("#", module)
        groups.setdefault(group, []).append(finding)
    merged = []
    for first, *others in groups.values():
        if others:
            modules = words.fold(other.details["module"] for other in others)
            first = replace(first, message=f"{first.message} Likewise in {words.some(list(modules))}.")
        merged.append(first)
    return merged


def ranks_of(finding: Finding) -> str:
    ranks = finding.details.get("ranks") or ([] if finding.rank is None else [finding.rank])
    return f"rank {words.some([str(rank) for rank in ranks], 8)}: " if ranks else ""


def keys_of(finding: Finding) -> list[str]:
    """The finding's keys, folded into patterns. Empty if its message names them all."""
    if len(finding.keys) <= 3 and all(_names(finding.message, key) for key in finding.keys):
        return []
    return list(words.fold(finding.keys))


def coverage(report: Report) -> dict[str, list[str]]:
    """The closing lines, by label. They show the settings, since a tolerance that nobody sees makes a false pass."""
    lines = {"confirmed": _causes(report, confirmed=True), "unconfirmed": _causes(report, confirmed=False)}
    lines |= {"covered": report.covered, "not covered": report.not_covered}
    if config := report.details.get("config"):
        settings = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in config["settings"].items())
        lines["settings"] = [f"{', '.join(settings)}, from {config['file']}"]
    return {label: items for label, items in lines.items() if items}


def _causes(report: Report, *, confirmed: bool) -> list[str]:
    return list(dict.fromkeys(f.cause for f in report.findings if f.details.get("confirmed") is confirmed))


def _names(message: str, key: str) -> bool:
    """True if the message has the whole key: `head.bias` does not name `bias`, nor `layers.10` `layers.1`."""
    return key in message and re.search(rf"(?<![\w.]){re.escape(key)}(?!\.?\w)", message) is not None
