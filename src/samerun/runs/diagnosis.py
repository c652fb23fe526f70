"""From two runs to findings: observe, suspect, confirm, word."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from samerun.core.report import Finding
from samerun.runs import suspects, variables, wording
from samerun.runs.confirm import Experiments, Result, prove
from samerun.runs.differences import Kind
from samerun.runs.observe import Observation, observe
from samerun.runs.pairs import RunPair
from samerun.runs.suspects import ORDER, Remedy
from samerun.runs.variables import Behaviour
from samerun.runs.wording import idle, proofs


class Diagnosis(NamedTuple):
    observation: Observation
    findings: list[Finding]
    """Upstream first. Rounding is not among them."""
    harmless: list[str]
    foreign: list[str]
    """Variables of libraries that the restart lost, and that no step used. They are not judged."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def diagnose(runs: RunPair, experiments: Experiments | None = None, proved: Container[str] = ()) -> Diagnosis:
    """Without `experiments`, every cause is a suspicion. None is made for causes that are `proved` already."""
    observation, differing = observe(runs), variables.differing(runs)
    findings = _of_departure(Result(runs, observation), experiments, proved) if observation.differences else []
    named = {key for finding in findings for key in finding.keys}
    unnamed = [
        variable for variable in differing if variable.behaviour is Behaviour.LOST and variable.name not in named
    ]
    if copies := [variable for variable in unnamed if variable.is_own and variable.is_copy]:
        findings.append(idle.lost_copy(copies))
    findings.sort(key=lambda finding: (finding.step, ORDER.index(finding.cause)))
    lost = [variable for variable in unnamed if variable.is_own and not variable.is_copy]
    if observation.differences:
        # State that no step used leaves the variables as they were, so those that differ are lost too.
        if lost and runs.end_alike and all(difference.kind is Kind.COPIES for difference in observation.differences):
            findings.append(idle.finding(lost, saved=False))
        return Diagnosis(observation, findings, [], [])
    if saved := [variable for variable in lost if variable.is_saved]:
        findings.append(_confirmed(idle.finding(saved, saved=True), runs, experiments))
    if unsaved := [variable for variable in lost if not variable.is_saved]:
        findings.append(idle.finding(unsaved, saved=False))
    foreign = [variable.name for variable in unnamed if not variable.is_own]
    return Diagnosis(observation, findings, idle.harmless(observation, differing), foreign)


def _of_departure(observed: Result, experiments: Experiments | None, proved: Container[str]) -> list[Finding]:
    likeliest = suspects.theories(observed.observation)[0]
    if experiments is None or all(suspect.cause in proved for suspect in likeliest):
        findings = [finding for suspect in likeliest for finding in wording.findings(suspect)]
        return [proofs.unproved(finding, tried=False) for finding in findings] if observed.runs.restart else findings
    cures = prove(experiments, observed)
    findings = [finding for suspect in cures.cured for finding in proofs.findings(suspect, cures)]
    left = [finding for suspect in cures.open for finding in wording.findings(suspect)]
    return findings + [proofs.unproved(finding, tried=True) for finding in left]


def _confirmed(finding: Finding, runs: RunPair, experiments: Experiments | None) -> Finding:
    result = experiments and experiments.run([Remedy("variables", finding.keys)], runs.offset)
    if not result or result.observation.differences:
        return proofs.unproved(finding, tried=experiments is not None)
    last = result.runs.pairs(result.runs.compared[-1] if runs.repeats else runs.offset)
    if any(variables.gap(pair.a, pair.b, name) for pair in last for name in finding.keys):
        return proofs.unproved(finding, tried=True)
    message = f"{finding.message} {proofs.sentence(proofs.quoted(finding.keys), result)}"
    return replace(finding, message=message, details={**finding.details, "confirmed": True})
