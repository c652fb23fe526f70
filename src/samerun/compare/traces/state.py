"""The state with which a step begins: weights and their copies, buffers, the optimizer's state and the loss scale."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from samerun.compare.traces import clues, marks
from samerun.compare.traces.inventory import NEVER_SAVED, NOT_LOADED, SAVED_WRONG
from samerun.compare.traces.records import Marks, Update
from samerun.compare.traces.runs import Pair
from samerun.core import words
from samerun.core.report import Finding

_FATES = {
    NEVER_SAVED: " The checkpoint does not hold the right values.",
    SAVED_WRONG: " The checkpoint already holds the wrong values.",
    NOT_LOADED: " The checkpoint holds the right values, so they are lost in or after loading.",
}
_WHEN_SAVED_WRONG = "Save the live tensors, in their own type, after the update. Copy them first for a background save."
_WHEN_NOT_LOADED = "Load it from the checkpoint, and let nothing rebuild, cast or step it before training goes on."
_ABRUPT = 0.01
_NO_EFFECT = 1e-3


class Kind(NamedTuple):
    cause: str
    noun: str
    get: Callable[[Update], Marks]
    fix: str


def entry_buffers(update: Update) -> Marks:
    """As each was before the first call that used it."""
    return {name: mark for call in reversed(update.calls) for name, mark in call.buffers.items()}


def other_buffers(update: Update) -> Marks:
    """Those of models whose calls were not seen. This step's batch may already have changed them."""
    seen = entry_buffers(update)
    return {name: mark for name, mark in update.buffers.items() if name not in seen}


_SAVE_BUFFERS = "Save and load the whole state_dict(), and register the buffer with persistent=True."
WEIGHTS = Kind("weights", "weight tensor", lambda u: u.weights, "Save and load the state_dict() of every model.")
COPIES = Kind("weights", "weight copy", lambda u: u.copies, "Save and load this copy of the weights too.")
BUFFERS = Kind("buffers", "buffer", entry_buffers, _SAVE_BUFFERS)
OTHER_BUFFERS = Kind("buffers", "buffer", other_buffers, _SAVE_BUFFERS)
STATE = Kind("optimizer", "optimizer tensor", lambda u: u.state, "Save optimizer.state_dict(), and load it.")


class StateCheck:
    """Remembers which differences proved harmless, so that later steps do not blame them."""

    def __init__(self) -> None:
        self.muted: set[str] = set()
        self.harmless: list[str] = []

    def findings(self, pair: Pair) -> Iterator[Finding]:
        yield from _ties(pair)
        for kind in (WEIGHTS, COPIES, BUFFERS):
            yield from self.tensors(pair, kind)
        yield from optimizer(pair)
        yield from _scaler(pair)

    def tensors(self, pair: Pair, kind: Kind) -> Iterator[Finding]:
        a, b = kind.get(pair.a), kind.get(pair.b)
        names = [name for name in marks.differing(a, b) if name not in self.muted and not pair.runs.ignored(name)]
        held = [name for name in names if name in pair.runs.held]
        loose = [name for name in names if name not in pair.runs.held]
        if loose and pair.runs.restart and (reason := _why_harmless(pair, kind, loose)):
            self.muted.update(loose)
            self.harmless.append(f"{words.some(list(words.fold(loose)))} differed, but {reason}")
            loose = []
        for group in (held, loose):
            exact = kind in (WEIGHTS, BUFFERS) and pair.is_first
            if group and (exact or _beyond_rounding(pair, kind, group)):
                yield _finding(pair, kind, group)


def _beyond_rounding(pair: Pair, kind: Kind, names: list[str]) -> bool:
    a, b = marks.only(kind.get(pair.a), names), kind.get(pair.b)
    if pair.runs.repeats and (pair.results_same or not pair.is_first):
        return True
    return marks.distance(a, b) > max(pair.runs.tolerance, 2 * marks.coarsest(a))


def _why_harmless(pair: Pair, kind: Kind, names: list[str]) -> str | None:
    """For tensors that no optimizer holds."""

    def gap(at: Pair) -> float:
        return marks.distance(marks.only(kind.get(at.a), names), kind.get(at.b))

    later = list(pair.later())
    previous = gap(pair)
    for before, after in zip([pair, *later], later, strict=False):
        if _has_effect(before):
            return None
        if not set(names) <= kind.get(after.a).keys() & kind.get(after.b).keys():
            continue
        if previous > 1e-4 and gap(after) <= _ABRUPT * previous:
            return "were overwritten before they had any effect"
        previous = gap(after)
    own = marks.only(kind.get(pair.a), names)
    if kind is COPIES and not any(marks.differing(own, at.a.copies) for at in later[:1] + later[-1:]):
        return "never change and have no effect"
    if pair.rank and not any(
        name in pair.a.weights or name in entry_buffers(pair.a) for name in _of_trained(pair, names)
    ):
        lowest = kind.get(pair.runs.first[pair.index])
        if not marks.differing(marks.only(kind.get(pair.b), names), lowest) or not lowest.keys() & own.keys():
            return "only rank 0's are saved or used"
    return None


def _of_trained(pair: Pair, names: list[str]) -> list[str]:
    trained = {name.partition(".")[0] for name in pair.runs.held}
    return [name for name in names if name.partition(".")[0] in trained]


def _has_effect(pair: Pair) -> bool:
    return pair.loss_distance > (pair.runs.tolerance if pair.is_first else max(pair.runs.tolerance, _NO_EFFECT))


def _finding(pair: Pair, kind: Kind, names: list[str]) -> Finding:
    a, b = marks.only(kind.get(pair.a), names), marks.only(kind.get(pair.b), names)
    subject = words.count(len(names), kind.noun, kind.noun.replace("copy", "copie") + "s")
    subject += " differs" if len(names) == 1 else " differ"
    if not pair.is_first:
        before = "from the start" if pair.index == 0 else "although all before it was the same"
        message = f"{subject} at step {pair.step}, {before}: {clues.size(pair, a, b)}."
        fix = "Something changes these between steps, by a counter or setting that the checkpoint lacks. Save it too."
        return pair.finding(kind.cause, message, keys=names, fix=fix)
    message = f"After the restart, {subject}: {clues.explain(pair, kind.get, a, b)}."
    comparable = len(pair.runs.a) == 1 or pair.runs.inventory.holds(marks.only(pair.a.weights, pair.a.after).values())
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
    names = [name for name in missing + extra + marks.differing(a.state, b.state) if not pair.runs.ignored(name)]
    if names and (missing or extra or pair.is_first or _beyond_rounding(pair, STATE, names)):
        yield _finding(pair, STATE, names)


def _listed(names: Marks, others: Marks) -> str:
    own = next((name for name, other in zip(names, [*others, None], strict=False) if name != other), None)
    return words.count(len(names), "tensor") + (f" (with {own})" if own else "")


def _scaler(pair: Pair) -> Iterator[Finding]:
    a, b = pair.a.scaler, pair.b.scaler
    if not marks.all_same(a, b):
        names = marks.differing(a, b) or ["scale"]
        values = [marks.scalar(side[names[0]]) if names[0] in side else "off" for side in (a, b)]
        message = f"At step {pair.step}, the GradScaler's {names[0].replace('_', ' ')} is {pair.versus(*values)}."
        fate = pair.runs.inventory.fate_of_key("_growth_tracker") if pair.is_first else None
        fix = "Save scaler.state_dict() after scaler.update(), and load it."
        details = {"fate": fate} if fate else {}
        yield pair.finding("scaler", message + _FATES.get(fate or "", ""), keys=names, fix=fix, **details)
