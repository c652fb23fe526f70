"""A restart's steps, held against those of the run that was not interrupted."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from samerun.core.report import Finding
from samerun.probe.plan import Plan
from samerun.resume.lineage import Lineage
from samerun.resume.report import Trial
from samerun.resume.restart import Restart
from samerun.runs import replicas, timeline
from samerun.runs.confirm import Lab
from samerun.runs.diagnosis import diagnose
from samerun.runs.pairs import EXACT_TOLERANCE, Runs
from samerun.runs.straight import compare_straight, noise_floor, rounding, wild_streams
from samerun.runs.suspects import Remedy
from samerun.traces.reader import Trace

_NAMES = ("the straight run", "a second run")


class Noise(NamedTuple):
    """What two straight runs show. `Runs` describes the fields."""

    repeats: bool
    tolerance: float
    wild: frozenset[str]


def partings(straight: Trace, second: Trace, ignored: Callable[[str], bool]) -> list[Finding]:
    """Why two straight runs part, if they do by more than rounding."""
    return compare_straight(straight, second, _NAMES, ignored)[1].errors


def measure_noise(
    straight: Trace, killed: Trace, lineage: Lineage, ignored: Callable[[str], bool]
) -> Noise | list[Finding]:
    """Up to the kill, `killed` is a second straight run. Findings say why the two part."""
    runs, diagnosis = compare_straight(straight, killed, _NAMES, ignored)
    if diagnosis.errors:
        return diagnosis.errors
    outcome = diagnosis.outcome
    if not (first := outcome.rounding):
        return Noise(True, EXACT_TOLERANCE, wild_streams(runs))
    lineage.drift = outcome.drift
    floor, measured = noise_floor(straight), max(first.forward_distance, first.gradient_distance)
    return Noise(False, min(max(floor, 10 * measured), 30 * floor), wild_streams(runs))


def compare_steps(restart: Restart, noise: Noise, trial: Trial) -> None:
    """Add the findings and fields to `trial`, and the drift to the lineage."""
    lineage, request, runs = restart.lineage, restart.request, _runs(restart, noise)
    apart = replicas.drifted(lineage.ranks, request.ignored)
    if any(finding.severity == "error" for finding in apart):  # no checkpoint of one rank's could then be right
        trial.findings += apart
        return
    lab = Lab(runs, restart.reruns, str(restart.folder)) if request.confirm else None
    diagnosis = diagnose(runs, lab, restart.proved)
    outcome = diagnosis.outcome
    trial.fields |= timeline.summarise(runs, diagnosis)
    if runs.compared:
        trial.covered = f"steps {trial.fields['first_step']} to {trial.fields['last_step']}"
    trial.findings += diagnosis.findings
    trial.foreign = diagnosis.foreign
    trial.steps_follow = runs.end_alike
    trial.variables_follow = not diagnosis.findings and not diagnosis.foreign
    if diagnosis.errors:
        trial.findings += apart
    else:
        for pair in runs.pairs(runs.offset):
            trial.partly_seen += [name for name in pair.a.partly_seen + pair.b.partly_seen if not runs.ignored(name)]
        trial.findings += rounding(outcome, exact=request.exact, before=lineage.drift is not None)
    if lineage.drift is not None and restart.offset >= len(lineage):
        trial.unseen.append("the restart's first loss, to rounding: the killed process never computed it")
    if outcome.rounding or lineage.drift is not None:
        lineage.drift = max(outcome.drift, lineage.drift or 0)


def cure_plan(restart: Restart, noise: Noise, variables: Sequence[str]) -> Plan:
    """The plan for a restart in which these variables are put back as its first step begins."""
    return Lab(_runs(restart, noise), restart.reruns, str(restart.folder)).plan([Remedy("variables", variables)])


def _runs(restart: Restart, noise: Noise) -> Runs:
    lineage = restart.lineage
    return Runs(
        a=lineage.reference(restart.straight),
        b=restart.trace.ranks,
        fetches=(lineage.fetches + restart.straight.fetches, restart.trace.fetches),
        names=("the uninterrupted run", "the restart"),
        ignored=restart.request.ignored,
        restart=True,
        offset=restart.offset,
        handover=None if lineage.drift is None else (len(lineage), lineage.drift),
        pending=restart.pending,
        straight=restart.straight.ranks,
        inventory=restart.inventory,
        **noise._asdict(),
    )
