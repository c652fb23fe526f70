"""A report as JUnit XML: one test case, whose name stays the same from run to run, so CI keeps its history."""

from xml.etree import ElementTree

import click

from samerun.core.report import Report
from samerun.render import terminal
from samerun.render.parts import SIGNATURE
from samerun.render.text import printable

# An inconclusive check is an error and not a skip, which CI would show as green.
_OUTCOMES = {"fail": "failure", "inconclusive": "error"}


def render(report: Report, *, name: str, verbose: bool = False) -> str:
    outcome = _OUTCOMES.get(report.verdict)
    counts = {"tests": "1", "failures": str(int(outcome == "failure")), "errors": str(int(outcome == "error"))}
    root = ElementTree.Element("testsuites", counts, name="samerun")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=f"samerun {report.check}", skipped="0")
    case = ElementTree.SubElement(suite, "testcase", classname=f"samerun.{report.check}", name=printable(name))
    if outcome:
        causes = [finding.cause for finding in report.findings if finding.severity == "error" or outcome == "error"]
        cause = causes[0] if causes else "unchecked"
        text = ElementTree.SubElement(case, outcome, message=printable(report.summary), type=cause)
    else:
        text = ElementTree.SubElement(case, "system-out")
    text.text = click.unstyle(terminal.render(report, verbose=verbose))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{SIGNATURE}\n{ElementTree.tostring(root, "unicode")}\n'
