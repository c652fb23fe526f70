"""Where the tensors that a restart holds came from."""

import math
from collections.abc import Callable

from samerun.runs.pairs import Pair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update


def explain(pair: Pair, get: Callable[[Update], Summaries], a: Summaries, b: Summaries) -> str:
    """`a` and `b` hold only the tensors that differ."""
    if not b:
        return "the restart has no such state, like a new optimizer"
    if not a:
        return "the killed run had no such state, so loading made a step of its own"
    if a.keys() != b.keys():
        return f"the restart lacks {len(a.keys() - b.keys())} of them"
    name = next(iter(a))
    if (types := (summaries.parse(a[name]).dtype, summaries.parse(b[name]).dtype))[0] != types[1]:
        return f"the type is {pair.versus(*types)}"
    if dtype := summaries.cast_through(a, b):
        return f"the values were rounded to {dtype} and back"
    large = {name: summary for name, summary in a.items() if summaries.scalar(summary) is None}
    return (_origin(pair, get, b) or size(pair, large, b)) if large else size(pair, a, b)


def size(pair: Pair, a: Summaries, b: Summaries) -> str:
    if not (names := summaries.differing(a, b)):
        return "one run lacks them"
    x, y = summaries.scalar(a[names[0]]), summaries.scalar(b[names[0]])
    if x is not None and y is not None:
        return f"{'it' if len(a) == 1 else f'`{names[0]}`'} is {pair.versus(x, y)}"
    gap = summaries.distance(a, b)
    if gap == 0:
        return "in few elements, or by very little"
    return f"by about {gap:.2g} of their size" if math.isfinite(gap) else "beyond any rounding"


def _origin(pair: Pair, get: Callable[[Update], Summaries], b: Summaries) -> str | None:
    def found_in(update: Update) -> bool:
        return summaries.all_same(summaries.only(get(update), b), b)

    if found_in(pair.timeline[0]):
        return "the values are the initial ones"
    for rank, updates in pair.runs.a.items():
        if rank != pair.rank and pair.index < len(updates) and found_in(updates[pair.index]):
            return f"the values are rank {rank}'s"
    for index in sorted(range(1, len(pair.timeline)), key=lambda other: abs(other - pair.index)):
        if found_in(pair.timeline[index]):
            when = "stale" if index < pair.index else "too new"
            return f"the values are {when}, from after step {pair.runs.steps[index - 1]}"
    if summaries.is_zero({name: summary for name, summary in b.items() if summaries.scalar(summary) is None}):
        return "the values are zero"
    for elsewhere, text in ((get(pair.a), "the values belong to other tensors"), (pair.b.weights, _COPIED)):
        others = {
            summaries.digest(summary) for name, summary in elsewhere.items() if not summaries.same(b.get(name), summary)
        }
        if all(summaries.parse(summary).digest in others for summary in b.values()):
            return text
    return None


_COPIED = "the values are a fresh copy of the trained weights"
