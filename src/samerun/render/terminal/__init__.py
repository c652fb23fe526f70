"""A report as terminal text: the verdict, the findings, the check's own table, and what was covered.

A check with a table has a module of its name here, with `body(report, verbose) -> list[str]`.
"""

import importlib
import importlib.util
import textwrap

import click

from samerun.core import words
from samerun.core.report import Finding, Report
from samerun.render.parts import coverage, is_listing, keys_of, listed, own_details, ranks_of
from samerun.render.text import left_out, printable

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_MOST_FINDINGS = 8
_MOST_KEYS = 3
_LONGEST_KEY = 100
_LONGEST_LIST = 160
"""A longer list of what was covered gets a line for each item."""


def render(report: Report, *, verbose: bool = False, width: int = 120) -> str:
    """The text carries colour codes; `click.echo` and `click.unstyle` remove them."""
    lines = [_headline(report)]
    findings = listed(report, verbose)
    is_bad_input = not report.covered and [finding.message for finding in findings] == [report.summary]
    if is_bad_input and not findings[0].details.get("log"):
        # Bad input is answered in one line.
        lines[0] = f"{lines[0].rstrip('.?')}. {printable(findings.pop().fix or '')}"
    shown = findings if verbose else findings[:_MOST_FINDINGS]
    footer = coverage(report)
    column = max(map(len, [finding.cause for finding in shown] + list(footer)), default=0)
    for finding in shown:
        colour = "red" if finding.severity == "error" else "yellow"
        lines += _labelled(finding.cause, colour, _paragraphs(finding, report, verbose), column, width)
    lines += [f"  {line}" for line in left_out(len(findings) - len(shown), "more finding")]
    if table := body(report, verbose):
        lines += ["", *(f"  {line}".rstrip() for line in table), ""]
    for label, items in footer.items():
        joined = "; ".join(items)
        lines += _labelled(label, None, [joined] if len(joined) <= _LONGEST_LIST else items, column, width)
    return "\n".join(lines).rstrip()


def body(report: Report, verbose: bool) -> list[str]:
    """The check's own table, if it has one."""
    name = f"{__name__}.{report.check}"
    if not own_details(report) or importlib.util.find_spec(name) is None:
        return []
    return [printable(line) for line in importlib.import_module(name).body(report, verbose)]


def _headline(report: Report) -> str:
    if is_listing(report):
        return click.style(printable(report.summary), bold=True)
    return f"{click.style(report.verdict.upper(), fg=_COLOURS[report.verdict], bold=True)}  {printable(report.summary)}"


def _paragraphs(finding: Finding, report: Report, verbose: bool) -> list[str]:
    paragraphs = []
    if finding.message != report.summary:
        label = "warning: " if finding.severity == "warning" and report else ""
        paragraphs.append(label + ranks_of(finding) + finding.message)
    if folded := keys_of(finding):
        named = ", ".join(folded) if verbose else words.some([_clipped(key) for key in folded], _MOST_KEYS)
        paragraphs.append(f"in: {named}")
    paragraphs += [f"| {line}" for line in finding.details.get("log", ())]
    if finding.fix:
        paragraphs.append(f"fix: {finding.fix}")
    return paragraphs


def _clipped(key: str) -> str:
    """The key without its middle, if it is very long, as when every other one of a thousand layers is folded."""
    half = _LONGEST_KEY // 2
    return key if len(key) <= _LONGEST_KEY else f"{key[:half]} ... {key[-half:]}"


def _labelled(label: str, colour: str | None, paragraphs: list[str], column: int, width: int) -> list[str]:
    room = max(width - column - 4, 40)
    lines = []
    for paragraph in paragraphs:
        lines += textwrap.wrap(printable(paragraph), room, break_long_words=False, break_on_hyphens=False)
    first = click.style(label.ljust(column), fg=colour, dim=colour is None)
    return [f"  {' ' * column if i else first}  {line}" for i, line in enumerate(lines)]
