"""A report as terminal text: the verdict, the findings, the check's own table, and what was covered.

A check with a table has a module of its name here, with `body(report, verbose) -> list[str]`.
"""

import importlib
import importlib.util
import textwrap

import click

from samerun.core import words
from samerun.core.report import Finding, Report
from samerun.render.text import printable

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_MOST_FINDINGS = 8
_MOST_KEYS = 3
# These checks only describe, so "PASS" would promise more than was checked.
_LISTINGS = ("show", "metrics")


def render(report: Report, *, verbose: bool = False, width: int = 120) -> str:
    """The text carries colour codes; `click.echo` and `click.unstyle` remove them."""
    lines = [_headline(report)]
    findings = [finding for finding in report.findings if finding.message != report.summary or finding.fix]
    shown = findings if verbose else findings[:_MOST_FINDINGS]
    column = max(map(len, [finding.cause for finding in shown] + ["not covered" * bool(report.not_covered), "covered"]))
    for finding in shown:
        colour = "red" if finding.severity == "error" else "yellow"
        lines += _labelled(finding.cause, colour, _paragraphs(finding, report, verbose), column, width)
    if len(shown) < len(findings):
        lines.append(f"  ... and {words.count(len(findings) - len(shown), 'more finding')} (--verbose shows all)")
    if body := _body(report, verbose):
        lines += ["", *(f"  {printable(line)}".rstrip() for line in body), ""]
    for label, items in (("covered", report.covered), ("not covered", report.not_covered)):
        if items:
            lines += _labelled(label, None, ["; ".join(items)], column, width)
    return "\n".join(lines).rstrip()


def _headline(report: Report) -> str:
    if report.check in _LISTINGS and report.verdict == "pass":
        return click.style(printable(report.summary), bold=True)
    return f"{click.style(report.verdict.upper(), fg=_COLOURS[report.verdict], bold=True)}  {printable(report.summary)}"


def _paragraphs(finding: Finding, report: Report, verbose: bool) -> list[str]:
    paragraphs = []
    if finding.message != report.summary:
        ranks = finding.details.get("ranks") or ([] if finding.rank is None else [finding.rank])
        where = f"rank {words.some([str(rank) for rank in ranks], 8)}: " if ranks else ""
        paragraphs.append(("warning: " if finding.severity == "warning" and report else "") + where + finding.message)
    if finding.keys and not (len(finding.keys) == 1 and finding.keys[0] in finding.message):
        folded = list(words.fold(finding.keys))
        paragraphs.append("in: " + words.some(folded, len(folded) if verbose else _MOST_KEYS))
    paragraphs += [f"| {line}" for line in finding.details.get("log", ())]
    if finding.fix:
        paragraphs.append(f"fix: {finding.fix}")
    return paragraphs


def _labelled(label: str, colour: str | None, paragraphs: list[str], column: int, width: int) -> list[str]:
    room = max(width - column - 4, 40)
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(printable(paragraph), room, break_long_words=False, break_on_hyphens=False)
    ]
    first = click.style(label.ljust(column), fg=colour, dim=colour is None)
    return [f"  {' ' * column if i else first}  {line}" for i, line in enumerate(lines)]


def _body(report: Report, verbose: bool) -> list[str]:
    name = f"{__name__}.{report.check}"
    if not report.details or importlib.util.find_spec(name) is None:
        return []
    lines: list[str] = importlib.import_module(name).body(report, verbose)
    return lines
