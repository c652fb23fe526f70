"""The tensors with which a step begins, and where the other run's values came from."""

import math
from collections.abc import Callable

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs.differences import TENSORS, Difference, Kind
from samerun.runs.inventory import NEVER_SAVED, NOT_LOADED, SAVED_WRONG
from samerun.runs.pairs import UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

_NOUNS_AND_FIXES = {
    Kind.WEIGHTS: ("weights", "Save and load the state_dict() of every model."),
    Kind.COPIES: ("tensors shaped like the weights", "Save and load this too."),
    Kind.BUFFERS: ("buffers", "Save and load the whole state_dict(), and register the buffer with persistent=True."),
    Kind.OPTIMIZER: ("tensors of the optimizer", "Save optimizer.state_dict(), and load it."),
}
_FATES = {
    NEVER_SAVED: " The checkpoint does not hold the right values.",
    SAVED_WRONG: " The checkpoint already holds the wrong values.",
    NOT_LOADED: " The checkpoint holds the right values, so they are lost in or after loading.",
}
_FIXES = {
    SAVED_WRONG: "Save the live tensors, in their own type, after the update. Copy them first for a background save.",
    NOT_LOADED: "Load it from the checkpoint, and let nothing rebuild, cast or step it before training goes on.",
}
_COPIED = "the values are a fresh copy of the trained weights"


def state(found: Difference) -> Finding:
    pair, names, a, b = found.pair, found.names, dict(found.a), dict(found.b)
    runs, (noun, fix) = pair.runs, _NOUNS_AND_FIXES[found.kind]
    subject = f"`{names[0]}` differs" if len(names) == 1 else f"{len(names):,} {noun} differ"
    if not (pair.is_first or (found.kind is Kind.OPTIMIZER and pair.is_optimizers_first)):
        before = "from the start" if pair.index == 0 else "although all before it was the same"
        fix = "Something changes these between steps, by a counter or setting that the checkpoint lacks. Save it too."
        return pair.finding(f"{subject} at step {pair.step}, {before}: {_size(pair, a, b)}.", keys=names, fix=fix)
    clue = _explain(pair, TENSORS[found.kind], a, b)
    trained = summaries.only(pair.a.weights, pair.a.after)
    # A copy of the trained weights is in the checkpoint because they are, and so was not saved wrong.
    in_model = {summaries.digest(summary) for name, summary in trained.items() if name not in b}
    own = {name: summary for name, summary in b.items() if summaries.digest(summary) not in in_model}
    fate = runs.inventory.fate(a, own, comparable=len(runs.a) == 1 or runs.inventory.holds(trained.values()))
    fix = _FIXES.get(fate or "", fix)
    if _other_rank(pair, TENSORS[found.kind], b) is not None:
        fix = "Each rank has its own: save and load it for every rank."
    message = f"After the restart, {subject}: {clue}.{_FATES.get(fate or '', '')}"
    return pair.finding(message, keys=names, fix=fix, fate=fate)


def ties(found: Difference) -> Finding:
    pair, name = found.pair, found.names[0]
    sides = [f"tied to {side[name]}" if name in side else "a tensor of its own" for side in (found.a, found.b)]
    fix = "Tie the weights again after loading; load_state_dict(assign=True) unties them."
    return pair.finding(f"`{name}` is {pair.versus(*sides)}.", keys=found.names, fix=fix)


def held(found: Difference) -> Finding:
    pair, sides = found.pair, []
    for side, other in ((pair.a, pair.b), (pair.b, pair.a)):
        own = [f" (with {name})" for name in side.after if name not in other.after]
        sides.append(
            f"{side.optimizer.partition('(')[0]} over {words.count(len(side.after), 'tensor')}{''.join(own[:1])}"
        )
    fix = "Build the optimizer over the live model's parameters, in the same order, and then load its state."
    return pair.finding(f"Step {pair.step} updates with {pair.versus(*sides)}.", fix=fix)


def scaler(found: Difference) -> Finding:
    pair, name = found.pair, found.names[0]
    values = [summaries.scalar(side[name]) if name in side else "off" for side in (found.a, found.b)]
    message = f"At step {pair.step}, the GradScaler's {name.replace('_', ' ')} is {pair.versus(*values)}."
    fate = pair.runs.inventory.fate_of_key("_growth_tracker") if pair.is_first else None
    fix = "Save scaler.state_dict() after scaler.update(), and load it."
    return pair.finding(message + _FATES.get(fate or "", ""), keys=found.names, fix=fix, fate=fate)


def _explain(pair: UpdatePair, get: Callable[[Update], Summaries], a: Summaries, b: Summaries) -> str:
    """`a` and `b` hold only the tensors that differ."""
    if not b:
        return "the restart has no such state, like a new optimizer"
    if not a:
        return "the killed run had no such state, so loading made a step of its own"
    if a.keys() != b.keys():
        return f"the restart lacks {len(a.keys() - b.keys())} of them"
    name = next(iter(a))
    types = summaries.parse(a[name]).dtype, summaries.parse(b[name]).dtype
    if types[0] != types[1]:
        return f"the type is {pair.versus(*types)}"
    if dtype := summaries.cast_through(a, b):
        return f"the values were rounded to {dtype} and back"
    large = {name: summary for name, summary in a.items() if summaries.scalar(summary) is None}
    return (_origin(pair, get, b) or _size(pair, large, b)) if large else _size(pair, a, b)


def _size(pair: UpdatePair, a: Summaries, b: Summaries) -> str:
    if not (names := summaries.differing(a, b)):
        return "one run lacks them"
    x, y = summaries.scalar(a[names[0]]), summaries.scalar(b[names[0]])
    if x is not None and y is not None:
        return f"{'it' if len(a) == 1 else f'`{names[0]}`'} is {pair.versus(x, y)}"
    gap = summaries.distance(a, b)
    if gap == 0:
        return "in few elements, or by very little"
    return f"by about {gap:.2g} of their size" if math.isfinite(gap) else "beyond any rounding"


def _origin(pair: UpdatePair, get: Callable[[Update], Summaries], b: Summaries) -> str | None:
    def found_in(update: Update) -> bool:
        return summaries.all_same(summaries.only(get(update), b), b)

    if found_in(pair.timeline[0]):
        return "the values are the initial ones"
    if (rank := _other_rank(pair, get, b)) is not None:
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


def _other_rank(pair: UpdatePair, get: Callable[[Update], Summaries], b: Summaries) -> int | None:
    for rank, updates in pair.runs.a.items():
        theirs = get(updates[pair.index]) if rank != pair.rank and pair.index < len(updates) else {}
        if b and summaries.all_same(summaries.only(theirs, b), b):
            return rank
    return None
