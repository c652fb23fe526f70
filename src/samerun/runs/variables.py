"""The job's variables that differ after a restart, sorted by how they behave. Their names play no part."""

import enum
import itertools
import math
from typing import Any, NamedTuple

from samerun.probe.values import OBJECT
from samerun.runs import copies
from samerun.runs.pairs import RunPair, UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Update

# Under drift, a difference counts if it is this many times that between two straight runs.
_BEYOND_NOISE = 100
_HISTORY = 50


class Behaviour(enum.Enum):
    """Clocks, which differ between two straight runs too, and scratch, which the next step overwrites, are left out."""

    BOOKKEEPING = enum.auto()
    """Constant in the straight run, and changed only by the restart."""
    PASSING = enum.auto()
    """It comes right again by itself, as the sum of an epoch's losses or the last score does."""
    LOST = enum.auto()


class Variable(NamedTuple):
    name: str
    behaviour: Behaviour
    pair: UpdatePair
    """The restart's first update."""
    is_copy: bool = False
    """True if it holds a copy of the weights, which the restart lacks."""

    @property
    def values(self) -> tuple[Any, Any]:
        return value(self.pair.a, self.name), value(self.pair.b, self.name)

    @property
    def is_array(self) -> bool:
        return self.name in self.pair.a.arrays

    @property
    def is_absent(self) -> bool:
        return not _has(self.pair.b, self.name)

    @property
    def is_own(self) -> bool:
        """False if a library looks after it."""
        return self.name not in self.pair.b.foreign and self.name not in self.pair.a.foreign

    @property
    def is_saved(self) -> bool:
        """True if the checkpoint holds its right value."""
        inventory, right = self.pair.runs.inventory, self.values[0]
        if self.is_array:
            return inventory.holds_array(right, self.name)
        return inventory.holds_number(right, self.name)


def value(update: Update, name: str) -> Any:
    return update.arrays.get(name, update.numbers.get(name))


def differing(runs: RunPair) -> list[Variable]:
    """Each name once, for the lowest rank on which it differs."""
    found = {name: Variable(name, Behaviour.LOST, pair, is_error) for name, pair, is_error in copies.lacking(runs)}
    parts = tuple(f"{name}." for name in found)
    for pair in runs.pairs(runs.offset) if runs.restart else ():
        for name in [*pair.a.numbers, *pair.a.arrays]:
            if name in found or name.startswith(parts) or not _lost_by(pair, name) or runs.ignored(name):
                continue
            if behaviour := _behaviour(pair, name):
                found[name] = Variable(name, behaviour, pair)
    return list(found.values())


def gap(a: Update, b: Update, name: str) -> float:
    """How far apart two updates have it. Zero if either lacks it."""
    if not _has(a, name) or not _has(b, name):
        return 0.0
    x, y = value(a, name), value(b, name)
    if name in a.arrays and name in b.arrays:
        return 0.0 if summaries.same(x, y) else summaries.distance({name: x}, {name: y}) or math.inf
    if x == y:
        return 0.0
    return abs(x - y) if isinstance(x, int | float) and isinstance(y, int | float) else math.inf


def _has(update: Update, name: str) -> bool:
    return name in update.numbers or name in update.arrays


def _lost_by(pair: UpdatePair, name: str) -> float:
    """`gap`, but infinite for an attribute that the restart's object lacks as yet, or whose object is None."""
    holder = name.rpartition(".")[0]
    is_unset = not _has(pair.b, name) and pair.b.numbers.get(holder, "") in (None, OBJECT)
    if is_unset and pair.a.numbers.get(holder) == OBJECT and any(_has(later.b, name) for later in pair.later()):
        return math.inf
    return gap(pair.a, pair.b, name)


def _behaviour(pair: UpdatePair, name: str) -> Behaviour | None:
    runs, lost_by = pair.runs, _lost_by(pair, name)
    inputs = {summaries.digest(summary) for call in pair.b.calls for summary in call.inputs.values()}
    if summaries.digest(pair.b.arrays.get(name, "")) in inputs:
        return None  # it is the batch
    straight = pair.straight
    recent = range(max(pair.index - _HISTORY, 0), min(pair.index + 2, len(straight)))
    noise = max((gap(straight[index], pair.timeline[index], name) for index in recent), default=0.0)
    if noise and (runs.repeats or lost_by <= _BEYOND_NOISE * noise < math.inf or noise == math.inf):
        return None
    present = [update for update in straight if _has(update, name)]
    if not _changes(present, name):
        return Behaviour.BOOKKEEPING
    both = (later for later in pair.later() if _has(later.a, name) and _has(later.b, name))
    right = next((later for later in both if gap(later.a, later.b, name) <= _BEYOND_NOISE * noise), None)
    if right is None:
        return Behaviour.LOST
    if right.step <= pair.step + 1:
        return None
    # Of an object or a collection too little is seen to say that it came right.
    if value(pair.b, name) is None and isinstance(pair.a.numbers.get(name), str):
        return Behaviour.LOST
    return Behaviour.LOST if _came_right_by_luck(pair, name, present, right) else Behaviour.PASSING


def _came_right_by_luck(pair: UpdatePair, name: str, straight: list[Update], right: UpdatePair) -> bool:
    """True for a best score that the next one has beaten, and for what counts or averages over evaluations.

    A sum over an epoch's steps is meant to begin again, unless the job took care to save it.
    """
    history = _numbers(straight, name)
    if _is_record(history):
        return True
    is_count = _is_count(history)
    builds_on_itself = any(gap(pair.a, update, name) for update in pair.timeline[pair.index : right.index])
    follows_steps = 2 * _changes(straight, name) > pair.runs.steps[-1]
    if follows_steps:  # a place in the epoch is a count, and a correct restart may count from where it began
        return builds_on_itself and not is_count and Variable(name, Behaviour.LOST, pair).is_saved
    return builds_on_itself or is_count


def _changes(updates: list[Update], name: str) -> int:
    return sum(bool(gap(old, new, name)) for old, new in itertools.pairwise(updates))


def _numbers(updates: list[Update], name: str) -> list[float]:
    """Its values, wherever it is a number or an array of one."""
    found = []
    for update in updates:
        if name in update.arrays:
            number = summaries.scalar(update.arrays[name])
            found += [] if number is None else [number]
        elif isinstance(update.numbers[name], int | float) or update.numbers[name] in ("inf", "-inf"):
            found.append(float(update.numbers[name]))
    return found


def _is_record(history: list[float]) -> bool:
    return len(set(history)) > 1 and history in (sorted(history), sorted(history, reverse=True))


def _is_count(history: list[float]) -> bool:
    """True if it only ever moves by one, or back to where it began."""
    moves = [(old, new) for old, new in itertools.pairwise(history) if old != new]
    return bool(moves) and all(abs(new - old) == 1 or new == history[0] for old, new in moves)
