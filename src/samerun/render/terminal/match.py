"""The rules by which B comes from A."""

from typing import Any

from samerun.core import words
from samerun.core.report import Report
from samerun.render.text import left_out, table

_MOST_RULES = 24
_MOST_RULES_AFTER_ERRORS = 8
_LONGEST_KEYS = 60


def body(report: Report, verbose: bool) -> list[str]:
    rules = report.details.get("rules", [])
    if not verbose and not report:
        # The rules that the findings are about come first.
        blamed: set[str] = set()
        for finding in report.findings:
            if finding.severity == "error":
                blamed.update(map(words.masked, finding.keys))
        rules = sorted(rules, key=lambda rule: rule["holds"] and _unfolded(rule["keys"][0]) not in blamed)
    shown = rules if verbose else rules[: _MOST_RULES if report else _MOST_RULES_AFTER_ERRORS]
    rows = [[_keys(rule["keys"], verbose), "<-", _keys(rule["sources"], verbose), how(rule)] for rule in shown]
    return table(rows) + left_out(len(rules) - len(shown), "more rule")


def how(rule: dict[str, Any]) -> str:
    """The transform, with the largest error under it."""
    error = float(rule["rel_l2"])
    figures = [_percent(error)] if error else []
    if figures and "allowed_rel_l2" in rule:
        figures.append(f"{_percent(float(rule['allowed_rel_l2']))} allowed")
    if not rule["holds"]:
        figures.append("does not hold")
    return str(rule["transform"]) + (f" ({', '.join(figures)})" if figures else "")


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if 1e-4 <= share < 0.995 else f"{share:.2g}"


def _keys(patterns: list[str], verbose: bool) -> str:
    """Several are shown by the parts in which they differ: `attn.{q,k,v}.weight`."""
    parts = [pattern.split(".") for pattern in patterns]
    text = ", ".join(patterns)
    if len({len(each) for each in parts}) == 1:
        columns = [list(dict.fromkeys(column)) for column in zip(*parts, strict=True)]
        varying = [column for column in columns if len(column) > 1]
        if len(varying) == 1 and "{" not in "".join(varying[0]):
            text = ".".join(column[0] if len(column) == 1 else "{" + ",".join(column) + "}" for column in columns)
    half = _LONGEST_KEYS // 2 + 8
    return text if verbose or len(text) <= 2 * half else f"{text[:half]}...{text[-half:]}"


def _unfolded(pattern: str) -> str:
    return words.masked(pattern).replace("{#..#}", "#")
