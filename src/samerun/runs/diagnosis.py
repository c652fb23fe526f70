"""From two runs to findings: observe, suspect, confirm, word."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from samerun.core.report import Finding
from samerun.runs import suspects, variables, wording
from samerun.runs.confirm import Lab, Result, prove
from samerun.runs.differences import Kind
from samerun.runs.observe import Outcome, observe
from samerun.runs.pairs import Runs
from samerun.runs.suspects import ORDER, Remedy
from samerun.runs.variables import Behaviour, Variable
from samerun.runs.wording import idle, proofs


class Diagnosis(NamedTuple):
    outcome: Outcome
    findings: list[Finding]
    """Upstream first. Rounding is not among them."""
    harmless: list[str]
    foreign: list[str]
    """Variables of libraries that the restart lost, and that no step used. They are not judged."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def diagnose(runs: Runs, lab: Lab | None = None, proved: Container[str] = ()) -> Diagnosis:
    """Without a `lab` no experiment is made, nor is one made for causes that are `proved` already."""
    outcome = observe(runs)
    if not outcome.differences:
        return _without_departure(runs, outcome, lab)
    likeliest = suspects.theories(outcome)[0]
    if lab is None or all(suspect.cause in proved for suspect in likeliest):
        findings = [finding for suspect in likeliest for finding in wording.findings(suspect)]
        findings = [proofs.unproved(finding, tried=False) for finding in findings] if runs.restart else findings
    else:
        proof = prove(lab, Result(runs, outcome))
        findings = [found for suspect in proof.cured for found in proofs.findings(suspect, proof)]
        left = [finding for suspect in proof.open for finding in wording.findings(suspect)]
        findings += [proofs.unproved(finding, tried=True) for finding in left]
    findings.sort(key=lambda finding: (finding.step, ORDER.index(finding.cause)))
    # State that no step used leaves the variables as they were, so those that differ are lost too.
    if all(difference.kind is Kind.COPIES for difference in outcome.differences) and runs.end_alike:
        named = {key for finding in findings for key in finding.keys}
        lost = [variable for variable in _lost(variables.differing(runs)) if variable.name not in named]
        findings += [idle.finding(lost, saved=False)] if lost else []
    return Diagnosis(outcome, findings, [], [])


def _lost(differing: list[Variable]) -> list[Variable]:
    return [variable for variable in differing if variable.behaviour is Behaviour.LOST and variable.is_own]


def _without_departure(runs: Runs, outcome: Outcome, lab: Lab | None) -> Diagnosis:
    """Variables that no step uses may still be lost. That is an error if the checkpoint holds them."""
    differing = variables.differing(runs)
    saved = [variable for variable in _lost(differing) if variable.is_saved]
    unsaved = [variable for variable in _lost(differing) if not variable.is_saved]
    findings = [_confirmed(idle.finding(saved, saved=True), runs, lab)] if saved else []
    findings += [idle.finding(unsaved, saved=False)] if unsaved else []
    foreign = [variable.name for variable in differing if variable.behaviour is Behaviour.LOST and not variable.is_own]
    return Diagnosis(outcome, findings, idle.harmless(outcome, differing), foreign)


def _confirmed(finding: Finding, runs: Runs, lab: Lab | None) -> Finding:
    result = lab and lab.run([Remedy("variables", finding.keys)], runs.offset)
    if not result or result.outcome.differences:
        return proofs.unproved(finding, tried=lab is not None)
    last = result.runs.pairs(result.runs.compared[-1] if runs.repeats else runs.offset)
    if any(variables.gap(pair.a, pair.b, name) for pair in last for name in finding.keys):
        return proofs.unproved(finding, tried=True)
    message = f"{finding.message} {proofs.sentence(proofs.quoted(finding.keys), result)}"
    return replace(finding, message=message, details={**finding.details, "confirmed": True})
