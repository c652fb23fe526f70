"""Comparing two runs that both began at the start, and saying how two runs differ by rounding."""

from collections.abc import Callable
from typing import Literal

from samerun.core import words
from samerun.core.report import Finding, blocked
from samerun.runs import streams
from samerun.runs.diagnosis import Diagnosis, diagnose
from samerun.runs.observe import Observation
from samerun.runs.pairs import NOISE_FLOOR, RunPair
from samerun.traces import summaries
from samerun.traces.reader import Trace

_BUCKETS = (
    "With three or more ranks this is expected: DDP rebuilds its buckets after each process's first step, which "
    "changes the order of the sums."
)


def compare_straight(
    a: Trace, b: Trace, names: tuple[str, str], ignored: Callable[[str], bool], rtol: float = 0.0
) -> tuple[RunPair, Diagnosis]:
    tolerance = max(10 * noise_floor(a), rtol)
    runs = RunPair(
        a=a.ranks, b=b.ranks, fetches=(a.fetches, b.fetches), names=names, tolerance=tolerance, ignored=ignored
    )
    return runs, diagnose(runs)


def noise_floor(trace: Trace) -> float:
    return max(NOISE_FLOOR.get(update.precision, NOISE_FLOOR["full"]) for update in trace.updates[:8])


def unseeded_streams(runs: RunPair) -> frozenset[str]:
    pairs = (pair for index in runs.compared for pair in runs.pairs(index))
    return frozenset(stream for pair in pairs for stream in streams.differing(pair))


def rounding(observation: Observation, *, exact: bool, before: bool = False) -> list[Finding]:
    """Under `exact` it is an error. `before` says that the runs had drifted apart before these steps."""
    severity: Literal["error", "warning"] = "error" if exact else "warning"
    if not (pair := observation.rounding):
        return [Finding(cause="rounding", severity=severity, message="Two runs differ by rounding.")] if before else []
    gradients = summaries.differing(pair.a.gradients, pair.b.gradients)
    if not pair.forward_same:
        what, gap = "the outputs differ", pair.forward_distance
    elif gradients:
        what, gap = "the gradients differ", pair.gradient_distance
    else:
        what, gap = "the weights differ", summaries.distance(pair.a.after, pair.b.after)
    size = f"about {gap:.1g} of their size" if gap else "too little to measure"
    message = f"From step {pair.step} on, {what} by rounding: {size}"
    message += f", growing to {observation.drift:.1g}." if observation.drift > 2 * gap else "."
    fix = "Try --deterministic. `samerun repeat` names the op that does not repeat."
    if pair.is_first and pair.runs.repeats and pair.forward_same and len(pair.runs.a) > 2:
        message, fix = f"{message} {_BUCKETS}", "For equal bits, give DDP find_unused_parameters=True."
    shown = fix if exact and pair.runs.restart else None
    return [Finding(cause="rounding", severity=severity, message=message, step=pair.step, fix=shown)]


def probe_failures(*traces: Trace) -> list[Finding]:
    errors = list(dict.fromkeys(error for trace in traces for error in trace.errors))
    return [blocked(f"The probe failed to record some state: {words.some(errors, 2)}")] if errors else []


def unseen(trace: Trace) -> list[str]:
    """For a report's `not_covered`."""
    if trace.stood_down or not trace.ranks:
        return [f"{'some' if trace.ranks else 'the'} steps, because {reason}" for reason in trace.stood_down]
    if any(update.inner_steps for update in trace.updates):
        return ["the single steps inside a compiled loop (lax.scan, steps_per_execution): each call counts as one step"]
    if any(update.calls for update in trace.updates):
        return []
    seen_data = any(update.batch for update in trace.updates)
    return [f"the inputs{'' if seen_data else ', and so the batches,'} and outputs of compiled or functional code"]
