"""A restart's steps, held against those of the run that was not interrupted."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from samerun.core.report import Finding
from samerun.probe.plan import Plan
from samerun.resume.lineage import Lineage
from samerun.resume.report import Trial
from samerun.resume.restart import Restart
from samerun.runs import replicas, timeline
from samerun.runs.confirm import Experiments
from samerun.runs.diagnosis import diagnose
from samerun.runs.pairs import EXACT_TOLERANCE, RunPair
from samerun.runs.straight import compare_straight, noise_floor, rounding, unseeded_streams
from samerun.runs.suspects import Remedy
from samerun.traces.reader import Trace

_NAMES = ("the straight run", "a second run")


class Repeatability(NamedTuple):
    """What two straight runs show. `RunPair` describes the fields."""

    repeats: bool
    tolerance: float
    unseeded: frozenset[str]


def partings(straight: Trace, second: Trace, ignored: Callable[[str], bool]) -> list[Finding]:
    """Why two straight runs part, if they do by more than rounding."""
    return compare_straight(straight, second, _NAMES, ignored)[1].errors


def measure_repeatability(
    straight: Trace, killed: Trace, lineage: Lineage, ignored: Callable[[str], bool]
) -> Repeatability | list[Finding]:
    """Up to the kill, `killed` is a second straight run. Findings say why the two part."""
    runs, diagnosis = compare_straight(straight, killed, _NAMES, ignored)
    if diagnosis.errors:
        return diagnosis.errors
    observation = diagnosis.observation
    if not (first := observation.rounding):
        return Repeatability(True, EXACT_TOLERANCE, unseeded_streams(runs))
    lineage.drift = observation.drift
    floor, measured = noise_floor(straight), max(first.forward_distance, first.gradient_distance)
    return Repeatability(False, min(max(floor, 10 * measured), 30 * floor), unseeded_streams(runs))


def compare_steps(restart: Restart, repeatability: Repeatability, trial: Trial) -> None:
    """Add the findings and fields to `trial`, and the drift to the lineage."""
    lineage, request, runs = restart.lineage, restart.request, _runs(restart, repeatability)
    apart = replicas.drifted(lineage.ranks, request.ignored)
    if any(finding.severity == "error" for finding in apart):  # no checkpoint of one rank's could then be right
        trial.findings += apart
        return
    experiments = Experiments(runs, restart.reruns, str(restart.folder)) if request.confirm else None
    diagnosis = diagnose(runs, experiments, restart.proved)
    observation = diagnosis.observation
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
        trial.findings += rounding(observation, exact=request.exact, before=lineage.drift is not None)
    if lineage.drift is not None and restart.offset >= len(lineage):
        trial.unseen.append("the restart's first loss, to rounding: the killed process never computed it")
    if observation.rounding or lineage.drift is not None:
        lineage.drift = max(observation.drift, lineage.drift or 0)


def cure_plan(restart: Restart, repeatability: Repeatability, variables: Sequence[str]) -> Plan:
    """The plan for a restart in which these variables are put back as its first step begins."""
    return Experiments(_runs(restart, repeatability), restart.reruns, str(restart.folder)).plan(
        [Remedy("variables", variables)]
    )


def _runs(restart: Restart, repeatability: Repeatability) -> RunPair:
    lineage = restart.lineage
    return RunPair(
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
        **repeatability._asdict(),
    )
