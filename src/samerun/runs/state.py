"""The state with which a step begins: weights and their copies, buffers, the optimizer's state and the loss scale."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs import clues, harmless, results
from samerun.runs.inventory import NEVER_SAVED, NOT_LOADED, SAVED_WRONG
from samerun.runs.pairs import Pair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

_FATES = {
    NEVER_SAVED: " The checkpoint does not hold the right values.",
    SAVED_WRONG: " The checkpoint already holds the wrong values.",
    NOT_LOADED: " The checkpoint holds the right values, so they are lost in or after loading.",
}
_WHEN_SAVED_WRONG = "Save the live tensors, in their own type, after the update. Copy them first for a background save."
_WHEN_NOT_LOADED = "Load it from the checkpoint, and let nothing rebuild, cast or step it before training goes on."


class Kind(NamedTuple):
    cause: str
    noun: str
    get: Callable[[Update], Summaries]
    fix: str


def entry_buffers(update: Update) -> Summaries:
    """As each was before the first call that used it."""
    return {name: summary for call in reversed(update.calls) for name, summary in call.buffers.items()}


def other_buffers(update: Update) -> Summaries:
    """Those of models whose calls were not seen. This step's batch may already have changed them."""
    seen = entry_buffers(update)
    return {name: summary for name, summary in update.buffers.items() if name not in seen}


_SAVE_BUFFERS = "Save and load the whole state_dict(), and register the buffer with persistent=True."
WEIGHTS = Kind("weights", "weights", lambda u: u.weights, "Save and load the state_dict() of every model.")
COPIES = Kind("weights", "copies of weights", lambda u: u.copies, "Save and load this copy of the weights too.")
BUFFERS = Kind("buffers", "buffers", entry_buffers, _SAVE_BUFFERS)
OTHER_BUFFERS = Kind("buffers", "buffers", other_buffers, _SAVE_BUFFERS)
STATE = Kind("optimizer", "tensors of the optimizer", lambda u: u.state, "Save optimizer.state_dict(), and load it.")


class StateCheck:
    """Remembers which differences proved harmless, so that later steps do not blame them."""

    def __init__(self) -> None:
        self.muted: dict[str, str] = {}
        """Each name with the reason."""
        self.suspects: dict[int, Finding] = {}
        """By rank: scratch tensors that differed. They are blamed if the results differ, and nothing else does."""

    def findings(self, pair: Pair) -> Iterator[Finding]:
        yield from _ties(pair)
        for kind in (WEIGHTS, COPIES, BUFFERS):
            yield from self.tensors(pair, kind)
        yield from optimizer(pair)
        yield from _scaler(pair)

    def tensors(self, pair: Pair, kind: Kind) -> Iterator[Finding]:
        a, b = kind.get(pair.a), kind.get(pair.b)
        names = [name for name in summaries.differing(a, b) if name not in self.muted and not pair.runs.ignored(name)]
        held = [name for name in names if name in pair.runs.held]
        loose = [name for name in names if name not in pair.runs.held]
        if pair.runs.restart:
            reasons = {name: why for name in loose if (why := harmless.reason(pair, kind.get, name, kind is COPIES))}
            if suspects := [name for name, why in reasons.items() if why in harmless.UNLESS_IT_MATTERS]:
                self.suspects.setdefault(pair.rank, _finding(pair, kind, suspects))
            self.muted |= reasons
            loose = [name for name in loose if name not in reasons]
        for group in (held, loose):
            exact = kind in (WEIGHTS, BUFFERS) and pair.is_first
            if group and (exact or _beyond_rounding(pair, kind, group)):
                yield _finding(pair, kind, group)


def _beyond_rounding(pair: Pair, kind: Kind, names: list[str]) -> bool:
    a, b = summaries.only(kind.get(pair.a), names), kind.get(pair.b)
    if pair.runs.repeats and (pair.results_same or not pair.is_first):
        return True
    return summaries.distance(a, b) > max(pair.runs.tolerance, 2 * summaries.coarsest(a))


def _finding(pair: Pair, kind: Kind, names: list[str]) -> Finding:
    a, b = summaries.only(kind.get(pair.a), names), summaries.only(kind.get(pair.b), names)
    subject = f"`{names[0]}` differs" if len(names) == 1 else f"{len(names):,} {kind.noun} differ"
    if not (pair.is_first or (kind is STATE and pair.is_optimizers_first)):
        before = "from the start" if pair.index == 0 else "although all before it was the same"
        message = f"{subject} at step {pair.step}, {before}: {clues.size(pair, a, b)}."
        fix = "Something changes these between steps, by a counter or setting that the checkpoint lacks. Save it too."
        return pair.finding(kind.cause, message + results.differing_variables(pair), keys=names, fix=fix)
    message = f"After the restart, {subject}: {clues.explain(pair, kind.get, a, b)}."
    comparable = len(pair.runs.a) == 1 or pair.runs.inventory.holds(
        summaries.only(pair.a.weights, pair.a.after).values()
    )
    if (fate := pair.runs.inventory.fate(a, b, comparable=comparable)) is None:
        return pair.finding(kind.cause, message, keys=names, fix=kind.fix)
    fix = {NEVER_SAVED: kind.fix, SAVED_WRONG: _WHEN_SAVED_WRONG, NOT_LOADED: _WHEN_NOT_LOADED}[fate]
    if "rank 0" in message:
        fix = "Each rank has its own: save and load it for every rank."
    return pair.finding(kind.cause, message + _FATES[fate], keys=names, fix=fix, fate=fate)


def _ties(pair: Pair) -> Iterator[Finding]:
    a, b = pair.a, pair.b
    present = (a.weights.keys() | a.ties.keys()) & (b.weights.keys() | b.ties.keys())
    if names := [name for name in sorted(present) if a.ties.get(name) != b.ties.get(name)]:
        name = names[0]
        sides = [f"tied to {side.ties[name]}" if name in side.ties else "a tensor of its own" for side in (a, b)]
        fix = "Tie the weights again after loading; load_state_dict(assign=True) unties them."
        yield pair.finding("weights", f"`{name}` is {pair.versus(*sides)}.", keys=names, fix=fix)


def optimizer(pair: Pair) -> Iterator[Finding]:
    a, b = pair.a, pair.b
    if (a.optimizer, list(a.after)) != (b.optimizer, list(b.after)) and a.ties == b.ties:
        sides = [
            f"{side.optimizer.partition('(')[0]} over {_listed(side.after, other.after)}"
            for side, other in ((a, b), (b, a))
        ]
        fix = "Build the optimizer over the live model's parameters, in the same order, and then load its state."
        yield pair.finding("optimizer", f"Step {pair.step} updates with {pair.versus(*sides)}.", fix=fix)
        return
    # Loading may create state for weights that have had no gradient yet, and may never have one.
    extra = [name for name in b.state if name not in a.state and name.rpartition(".")[0] in b.gradients]
    missing = [name for name in a.state if name not in b.state]
    drifted = not pair.is_first and pair.runs.handover and pair.index >= pair.runs.handover[0]
    differing = [] if drifted else summaries.differing(a.state, b.state)
    names = [name for name in missing + extra + differing if not pair.runs.ignored(name)]
    if names and (missing or extra or pair.is_first or _beyond_rounding(pair, STATE, names)):
        yield _finding(pair, STATE, names)


def _listed(names: Summaries, others: Summaries) -> str:
    own = next((name for name, other in zip(names, [*others, None], strict=False) if name != other), None)
    return words.count(len(names), "tensor") + (f" (with {own})" if own else "")


def _scaler(pair: Pair) -> Iterator[Finding]:
    a, b = pair.a.scaler, pair.b.scaler
    if not summaries.all_same(a, b):
        names = summaries.differing(a, b) or ["scale"]
        values = [summaries.scalar(side[names[0]]) if names[0] in side else "off" for side in (a, b)]
        message = f"At step {pair.step}, the GradScaler's {names[0].replace('_', ' ')} is {pair.versus(*values)}."
        fate = pair.runs.inventory.fate_of_key("_growth_tracker") if pair.is_first else None
        fix = "Save scaler.state_dict() after scaler.update(), and load it."
        details = {"fate": fate} if fate else {}
        yield pair.finding("scaler", message + _FATES.get(fate or "", ""), keys=names, fix=fix, **details)
