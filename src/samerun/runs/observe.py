"""Going through two runs to the first update at which they differ in a way that matters, and by more than rounding.

Nothing after that is looked at, as it may be a mere consequence. Experiments find any further cause.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from samerun.runs import batches, copies, differences, harmless, streams
from samerun.runs.differences import TENSORS, Difference, Kind
from samerun.runs.pairs import RunPair, UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

_OTHER_BATCH = 0.3


@dataclass
class Observation:
    differences: list[Difference] = field(default_factory=list)
    """All at one update, over all ranks, upstream first. Empty if the runs never part."""
    rounding: UpdatePair | None = None
    """The first update whose results differ by rounding alone."""
    drift: float = 0.0
    """The furthest that outputs and gradients came apart by rounding."""
    excused: dict[str, str] = field(default_factory=dict)
    """The tensors, modules and streams that differed with no effect when they first did, each with the reason."""
    excused_tensors: list[Difference] = field(default_factory=list)
    """The tensors among those. They are suspects again if the results differ."""
    lacking: list[str] = field(default_factory=list)
    """The variables with a copy of the weights that a restart lacks. What they hold later is not compared."""


def observe(runs: RunPair) -> Observation:
    observation = Observation(lacking=[found.variable for found in copies.lacking(runs) if found.is_error])
    for index in runs.compared:
        pairs = runs.pairs(index)
        if all(pair.a == pair.b for pair in pairs):
            continue
        drifting = observation.rounding is not None
        if runs.handover and index >= runs.handover[0]:
            drifting, observation.drift = True, max(observation.drift, runs.handover[1])
        # With several ranks, one's fault changes every other's gradients, so results wait for all that goes in.
        found = [difference for pair in pairs for difference in _going_in(pair, observation, drifting)]
        found = found or (_beyond_drift(pairs, observation) if drifting else _coming_out(pairs))
        if found:
            observation.differences = sorted(found, key=lambda difference: difference.kind)
            break
        for pair in pairs:
            if not pair.results_same or not runs.held.isdisjoint(summaries.differing(pair.a.weights, pair.b.weights)):
                observation.drift = max(observation.drift, pair.forward_distance, pair.gradient_distance)
                observation.rounding = observation.rounding or pair
    return observation


def _going_in(pair: UpdatePair, observation: Observation, drifting: bool) -> list[Difference]:
    """Once the runs are `drifting`, only what does not depend on arithmetic can be judged."""
    found = differences.settings(pair, exact=not drifting or pair.is_first)
    if not drifting or pair.index == pair.runs.offset:
        found += differences.ties(pair) + differences.optimizer(pair) + differences.scaler(pair)
        found += _tensors(pair, Kind.WEIGHTS, TENSORS[Kind.WEIGHTS], observation)
        found += _tensors(pair, Kind.COPIES, TENSORS[Kind.COPIES], observation)
        found += _tensors(pair, Kind.BUFFERS, differences.entry_buffers, observation)
    elif pair.is_first or pair.is_optimizers_first:
        found += differences.optimizer(pair)
    sound = all(difference.kind > Kind.BUFFERS for difference in found)
    tolerance = pair.runs.tolerance if sound else _OTHER_BATCH
    if drifting:
        tolerance = min(max(tolerance, 100 * observation.drift), _OTHER_BATCH)
    feeding = batches.mismatch(pair, tolerance, exact=sound and not drifting)
    feeding += _with_effect(pair, observation, drifting)
    if not drifting and not feeding:
        found += _tensors(pair, Kind.BUFFERS, differences.other_buffers, observation)
    return found + feeding


def _tensors(
    pair: UpdatePair, kind: Kind, get: Callable[[Update], Summaries], observation: Observation
) -> list[Difference]:
    runs, a, b = pair.runs, get(pair.a), get(pair.b)
    known = observation.excused.keys() | copies.tensor_names(pair.a, observation.lacking)
    names = [name for name in summaries.differing(a, b) if name not in known and not runs.ignored(name)]
    trained = [name for name in names if name in runs.held]
    reasons = {name: harmless.reason(pair, get, name, kind is Kind.COPIES) for name in names if name not in runs.held}
    excused = {name: reason for name, reason in reasons.items() if reason}
    observation.excused |= excused
    observation.excused_tensors += differences.between(kind, pair, list(excused), a, b)
    found = []
    for group in (trained, [name for name in reasons if name not in excused]):
        exact = kind is not Kind.COPIES and pair.is_first
        if group and (exact or differences.is_beyond_rounding(pair, summaries.only(a, group), b)):
            found += differences.between(kind, pair, group, a, b)
    return found


def _with_effect(pair: UpdatePair, observation: Observation, drifting: bool) -> list[Difference]:
    """Modes and streams often differ in healthy runs. They count only if the step's results differ too."""
    sides = [(x.evaluating, y.evaluating) for x, y in pair.calls if x.module == y.module]
    modes = [differences.modes(pair, a, b) for a, b in sides or [(pair.a.evaluating, pair.b.evaluating)]]
    drawn = [stream for stream in streams.differing(pair) if streams.drawn_within(pair, stream)]
    found = next(filter(None, modes), []) + differences.between(Kind.STREAM, pair, drawn, {}, {})
    if drifting:  # an effect can no longer be told from the drift, so what had none before has none now
        found = [difference for difference in found if not observation.excused.keys() >= set(difference.names)]
    if not found or _has_effect(pair, observation.drift, drifting):
        return found
    observation.excused |= {name: harmless.NO_EFFECT for difference in found for name in difference.names}
    return []


def _has_effect(pair: UpdatePair, drift: float, drifting: bool) -> bool:
    if pair.runs.repeats and not drifting:
        return not pair.forward_same or not summaries.all_same(pair.a.gradients, pair.b.gradients)
    return max(pair.forward_distance, pair.gradient_distance) > max(pair.runs.tolerance, min(10 * drift, 0.01))


def _coming_out(pairs: list[UpdatePair]) -> list[Difference]:
    for stage in (differences.forward, differences.gradients, differences.update):
        if found := [difference for pair in pairs for difference in stage(pair)]:
            return found
    return []


def _beyond_drift(pairs: list[UpdatePair], observation: Observation) -> list[Difference]:
    found: list[Difference] = []
    for pair in pairs:
        found += differences.leaps(pair, observation.drift)
        before, handover = pair.runs.pair(pair.rank, pair.index - 1), pair.runs.handover
        # Across a handover, the reference's two updates come from different runs.
        if before and not (handover and handover[0] == pair.index):
            found += differences.averages(before, pair, observation.excused)
    return found
