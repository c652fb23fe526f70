"""What can differ between two runs at one update. Each function gives typed records, with no judgement and no prose."""

import enum
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from samerun.runs.pairs import NOISE_FLOOR, UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

_UPDATE_TOLERANCE = 0.01
_LEAP = 100
# Rounding can switch one ReLU, which moves a small model's gradients at once, but not by this much.
_LEAST_GRADIENT_LEAP = 0.1
_LASTING_STEPS = 3


class Kind(enum.IntEnum):
    """From upstream to downstream."""

    TIES = enum.auto()
    WEIGHTS = enum.auto()
    BUFFERS = enum.auto()
    COPIES = enum.auto()
    HELD = enum.auto()
    """Which weights the optimizer holds."""
    OPTIMIZER = enum.auto()
    SCALER = enum.auto()
    SETTINGS = enum.auto()
    MODE = enum.auto()
    INPUTS = enum.auto()
    STREAM = enum.auto()
    FORWARD = enum.auto()
    FROZEN = enum.auto()
    GRADIENTS = enum.auto()
    UPDATE = enum.auto()
    AVERAGE = enum.auto()
    """How an untrained copy of the weights moves."""


class Difference(NamedTuple):
    """`a` and `b` hold what each run has under `names`."""

    kind: Kind
    pair: UpdatePair
    names: list[str]
    a: Mapping[str, Any] = {}
    b: Mapping[str, Any] = {}
    drift: float | None = None
    """How far apart rounding had already taken the runs, if this is a leap beyond that."""


def between(
    kind: Kind, pair: UpdatePair, names: list[str], a: Mapping[str, Any], b: Mapping[str, Any]
) -> list[Difference]:
    """One record, or none if there are no names."""
    return [Difference(kind, pair, names, summaries.only(a, names), summaries.only(b, names))] if names else []


def entry_buffers(update: Update) -> Summaries:
    """As each was before the first call that used it."""
    return {name: summary for call in reversed(update.calls) for name, summary in call.buffers.items()}


def other_buffers(update: Update) -> Summaries:
    """Those of models whose calls were not seen. This step's batch may already have changed them."""
    seen = entry_buffers(update)
    return {name: summary for name, summary in update.buffers.items() if name not in seen}


TENSORS: dict[Kind, Callable[[Update], Summaries]] = {
    Kind.WEIGHTS: lambda update: update.weights,
    Kind.BUFFERS: lambda update: update.buffers | entry_buffers(update),
    Kind.COPIES: lambda update: update.copies,
    Kind.OPTIMIZER: lambda update: update.state,
}


def is_beyond_rounding(pair: UpdatePair, a: Summaries, b: Summaries) -> bool:
    if pair.runs.repeats and (pair.results_same or not pair.is_first):
        return True
    return summaries.distance(a, b) > max(pair.runs.tolerance, 2 * summaries.coarsest(a))


def ties(pair: UpdatePair) -> list[Difference]:
    a, b = pair.a, pair.b
    present = (a.weights.keys() | a.ties.keys()) & (b.weights.keys() | b.ties.keys())
    names = [name for name in sorted(present) if a.ties.get(name) != b.ties.get(name)]
    return between(Kind.TIES, pair, names, a.ties, b.ties)


def optimizer(pair: UpdatePair) -> list[Difference]:
    a, b, handover = pair.a, pair.b, pair.runs.handover
    if not pair.same_optimizer:
        return [Difference(Kind.HELD, pair, [])] if a.ties == b.ties else []
    # Loading may create state for weights that have had no gradient yet, and may never have one.
    extra = [name for name in b.state if name not in a.state and name.rpartition(".")[0] in b.gradients]
    missing = [name for name in a.state if name not in b.state]
    drifted = not pair.is_first and handover and pair.index >= handover[0]
    differing = [] if drifted else summaries.differing(a.state, b.state)
    names = [name for name in missing + extra + differing if not pair.runs.ignored(name)]
    if missing or extra or pair.is_first or is_beyond_rounding(pair, summaries.only(a.state, names), b.state):
        return between(Kind.OPTIMIZER, pair, names, a.state, b.state)
    return []


def scaler(pair: UpdatePair) -> list[Difference]:
    a, b = pair.a.scaler, pair.b.scaler
    return [] if summaries.all_same(a, b) else between(Kind.SCALER, pair, summaries.differing(a, b) or ["scale"], a, b)


def settings(pair: UpdatePair, *, exact: bool = True) -> list[Difference]:
    """Unless the runs are still `exact`, a rate that follows the loss may rightly differ."""
    a, b = pair.a.settings, pair.b.settings
    names = [name for name in a if name in b and not same_setting(a[name], b[name]) and not pair.runs.ignored(name)]
    if not exact and "plateau.best" in a:
        names = [name for name in names if not name.startswith("plateau.") and not name.endswith(".lr")]
    return between(Kind.SETTINGS, pair, names, a, b) if names and pair.same_optimizer else []


def same_setting(a: Any, b: Any) -> bool:
    """A closed form and a recurrence give the same schedule to the last few bits of a double."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_setting, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-11)
    return bool(a == b or (not a and not b))


def modes(pair: UpdatePair, a: list[str], b: list[str]) -> list[Difference]:
    """`a` and `b` are the modules in eval mode. A model that only one run has does not count."""
    apart = {name.partition(".")[0] for name in pair.a.weights} ^ {name.partition(".")[0] for name in pair.b.weights}
    names = [name for name in a + b if (name in a) != (name in b) and name.partition(".")[0] not in apart]
    return between(Kind.MODE, pair, names, dict.fromkeys(a, True), dict.fromkeys(b, True))


def forward(pair: UpdatePair) -> list[Difference]:
    coarsest = [] if pair.runs.repeats else [2 * summaries.coarsest(x.outputs) for x, _ in pair.calls]
    limit = max([pair.runs.tolerance, *coarsest])
    same_path = [call.module for call in pair.a.calls] == [call.module for call in pair.b.calls]
    if pair.forward_distance <= limit and (same_path or pair.forward_same or pair.is_first):
        return []
    return [Difference(Kind.FORWARD, pair, [x.module for x, y in pair.calls if pair.output_distance(x, y) > limit])]


def gradients(pair: UpdatePair) -> list[Difference]:
    a, b = pair.a.gradients, pair.b.gradients
    if pair.same_optimizer and (names := sorted(a.keys() ^ b.keys())):
        moved = summaries.differing(pair.a.after, pair.b.after)
        if moved or not summaries.is_zero(summaries.only(a | b, names)):
            return between(Kind.FROZEN, pair, names, a, b)
    if pair.gradient_distance <= max(pair.runs.tolerance, 4 * summaries.coarsest(a)):
        return []
    return between(Kind.GRADIENTS, pair, summaries.differing(a, b), a, b)


def update(pair: UpdatePair) -> list[Difference]:
    a, b, runs = pair.a, pair.b, pair.runs
    if not (names := summaries.differing(a.after, b.after)):
        return []
    from_the_same = summaries.all_same(a.gradients, b.gradients) and not summaries.differing(a.weights, b.weights)
    wrong = from_the_same and (runs.repeats or summaries.distance(a.after, b.after) > runs.tolerance)
    far = summaries.change_distance(a.weights, a.after, b.after) > max(_UPDATE_TOLERANCE, 10 * runs.tolerance)
    return between(Kind.UPDATE, pair, names, a.after, b.after) if wrong or far else []


def leaps(pair: UpdatePair, drift: float) -> Iterator[Difference]:
    """What rounding cannot explain once it has taken the runs `drift` apart, as it grows by degrees."""
    names = pair.a.gradients.keys() ^ pair.b.gradients.keys() if pair.same_optimizer else set()
    if names:  # for several steps, since rounding may route one batch past an expert
        own = (later for later in pair.later() if later.a.optimizer == pair.a.optimizer)
        for later in itertools.islice(own, _LASTING_STEPS - 1):
            names &= later.a.gradients.keys() ^ later.b.gradients.keys()
    limit = max(30 * NOISE_FLOOR.get(pair.a.precision, 0), _LEAP * drift)
    a, b = summaries.total_norm(pair.a.gradients), summaries.total_norm(pair.b.gradients)
    if not summaries.is_zero(summaries.only(pair.a.gradients | pair.b.gradients, names)):
        yield from between(Kind.FROZEN, pair, sorted(names), pair.a.gradients, pair.b.gradients)
    elif pair.loss_distance > limit:
        yield Difference(Kind.FORWARD, pair, [], drift=drift)
    elif pair.a.scaler == pair.b.scaler and abs(a - b) > max(limit, _LEAST_GRADIENT_LEAP) * max(a, b):
        yield Difference(Kind.GRADIENTS, pair, [], drift=drift)


def averages(before: UpdatePair, pair: UpdatePair, excused: Container[str]) -> list[Difference]:
    """The weights that no optimizer holds must move in the same steps, and alike if they start from the same values."""
    runs = pair.runs

    def untrained(update: Update) -> Summaries:
        every = update.weights | update.copies
        names = [name for name in every if name not in runs.held and name not in excused and not runs.ignored(name)]
        return summaries.only(every, names)

    old_a, old_b, a, b = map(untrained, (before.a, before.b, pair.a, pair.b))
    shared = [name for name in a if name in old_a and name in old_b and name in b]
    moved = [bool(summaries.differing(summaries.only(old, shared), new)) for old, new in ((old_a, a), (old_b, b))]
    start = {name: old_a[name] for name in shared if summaries.same(old_a[name], old_b[name])}
    # Only from equal trained weights does an average's move depend on its rate alone.
    alike = not summaries.differing(summaries.only(before.a.weights, runs.held), before.b.weights)
    limit = max(_UPDATE_TOLERANCE, 10 * runs.tolerance)
    if moved[0] != moved[1] or (alike and summaries.change_distance(start, a, b) > limit):
        return between(Kind.AVERAGE, pair, sorted(summaries.differing(a, b)), a, b)
    return []
