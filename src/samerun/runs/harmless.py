"""Why a tensor that no optimizer holds may differ after a restart, and do no harm."""

import itertools
import math
from collections.abc import Callable
from statistics import median

from samerun.runs.copies import empty_holder
from samerun.runs.pairs import UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

Getter = Callable[[Update], Summaries]

_SCRATCH = "every step replaces it"
_CONSTANT = "it never changes, and has no effect"
_OTHER_RANK = "only rank 0's is saved or used"
_SNAPSHOT = "it is only ever a fresh copy of other weights, and has no effect"
NO_EFFECT = "that had no effect"
_UNRELATED = 0.7
_ABRUPT = 0.01
_NEGLIGIBLE = 1e-3


def reason(pair: UpdatePair, get: Getter, name: str, is_copy: bool) -> str | None:
    """Why this difference is harmless, or None. Between two straight runs, only a scratch array may differ."""
    if not pair.runs.restart and not is_copy:
        return None
    own = [update for update in pair.timeline[pair.index : pair.index + 20] if update.optimizer == pair.a.optimizer]
    moves = [_gap(get(x), get(y), name) for x, y in itertools.pairwise(own)]
    if len(moves) > 1 and _UNRELATED < median(moves) < math.inf:
        return _SCRATCH
    if not pair.runs.restart:
        return None
    if is_copy and name not in get(pair.in_straight_run):
        return "only a restart holds it"
    # In the first update, a copy of the starting weights may still be those very arrays.
    first = get(pair.timeline[min(1, pair.index)]) | get(pair.timeline[0])
    now, last = get(pair.a), get(pair.timeline[-1])
    if is_copy and name in first and not any([*moves, _gap(first, now, name), _gap(now, last, name)]):
        return _CONSTANT
    # A variable that is there from the start is meant to last, as one for the best weights is.
    is_kept = is_copy and (name in get(pair.timeline[0]) or empty_holder(pair.timeline[0], name))
    if not is_kept and _is_snapshot(pair, get, name):
        return _SNAPSHOT
    if pair.rank and _is_rank_0s(pair, get, name):
        return _OTHER_RANK
    return "it is overwritten before it has any effect" if _heals(pair, get, name) else None


def _gap(a: Summaries, b: Summaries, name: str) -> float:
    return summaries.distance(summaries.only(a, [name]), b)


def _is_snapshot(pair: UpdatePair, get: Getter, name: str) -> bool:
    """True if each change makes it equal to another tensor, as for a copy for evaluation or a target network."""
    changes = 0
    for before, after in itertools.pairwise(pair.timeline):
        now = get(after)
        if name in now and not summaries.same(get(before).get(name, now[name]), now[name]):
            # An earlier restart puts it back to its first value.
            others = after.weights | after.copies | after.buffers | {"": get(pair.timeline[0]).get(name, "")}
            others.pop(name, None)
            if not any(summary and summaries.same(summary, now[name]) for summary in others.values()):
                return False
            changes += 1
    # An average's first value is a copy too.
    return changes > 1 and len(summaries.parse(get(pair.a)[name]).samples) > 1


def _is_rank_0s(pair: UpdatePair, get: Getter, name: str) -> bool:
    """True if the restart has rank 0's values in an untrained model, such as an average that only rank 0 saves."""
    model = name.partition(".")[0]
    if any(held.partition(".")[0] == model for held in pair.a.after):
        return False
    return summaries.same(get(pair.b)[name], get(pair.runs.first[pair.index]).get(name))


def _heals(pair: UpdatePair, get: Getter, name: str) -> bool:
    """True if the two runs' values come to agree at once, as for a fresh copy. An average gets there by degrees."""
    previous = _gap(get(pair.a), get(pair.b), name)
    for before, after in itertools.pairwise(itertools.chain([pair], pair.later())):
        if before.loss_distance > (pair.runs.tolerance if before.is_first else max(pair.runs.tolerance, _NEGLIGIBLE)):
            break
        a, b = get(after.a), get(after.b)
        if name in a and name in b:
            gap = _gap(a, b, name)
            if previous > 1e-4 and gap <= _ABRUPT * min(previous, 1) and _stays_close(after, get, name, gap):
                return True
            previous = gap
    return False


def _stays_close(pair: UpdatePair, get: Getter, name: str, gap: float) -> bool:
    """True if they are equal, or close in several elements. A single number may cross the other by chance."""
    if summaries.same(get(pair.a)[name], get(pair.b)[name]):
        return True
    return not pair.runs.repeats and gap < _NEGLIGIBLE and len(summaries.parse(get(pair.a)[name]).samples) > 4
