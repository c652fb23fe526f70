"""Variables in which the straight run keeps a copy of the weights, such as the best so far, and the restart none.

Such a copy is reported unless it is shown to be scratch. It is an error if it mirrors the weights and is meant to last.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from samerun.probe.values import EMPTY
from samerun.runs.pairs import RunPair, UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

_NEAR = 0.5
"""The most that a copy is apart from a weight, relative to its size. Unrelated tensors are about 1.4 apart."""
_MOST_TENSORS, _MOST_UPDATES = 8, 50


class Lacking(NamedTuple):
    variable: str
    pair: UpdatePair
    """The restart's first update."""
    is_error: bool


def lacking(runs: RunPair) -> list[Lacking]:
    """Each variable once, for the lowest rank that lacks it."""
    if not runs.restart:
        return []
    found: dict[str, Lacking] = {}
    # In JAX a copy that was just taken is the weights' own arrays, and shows only in the next update.
    for pair in runs.pairs(runs.offset) + runs.pairs(runs.offset + 1):
        absent = _tensors(pair.a).keys() - _tensors(pair.b).keys()
        for variable in sorted({_outermost_absent(pair.opening.b, path) for path in absent}):
            if variable in found or runs.ignored(variable) or _is_scratch(pair, variable):
                continue
            evidence = _mirrors_weights(pair, variable), _is_meant_to_last(pair, variable)
            if any(evidence):
                found[variable] = Lacking(variable, pair.opening, is_error=all(evidence))
    return list(found.values())


def tensor_names(update: Update, variables: Iterable[str]) -> set[str]:
    """The names, among the update's `copies` and `weights`, of all that these variables hold."""
    return {name for variable in variables for path, name in _names(update).items() if _is_within(path, variable)}


def empty_holder(update: Update, path: str) -> str | None:
    """The variable on this path that is None, zero or an empty collection, if there is one."""
    return next((name for name in _prefixes(path) if update.numbers.get(name, True) in (None, 0, EMPTY)), None)


def _is_scratch(pair: UpdatePair, variable: str) -> bool:
    """True if the restart makes the same again, or the job replaces it on a schedule whatever it held."""
    # After an earlier kill the reference is a restart too, and may still hold the checkpoint that it loaded.
    if not _held(pair.in_straight_run, variable):
        return True
    held, first = _held(pair.a, variable), pair.opening
    reported = {first.a.copies[name] for name in summaries.differing(first.a.copies, first.b.copies)}
    if not _held(first.a, variable) and reported.issuperset(held.values()):
        return True  # it was a second name for a copy that differs
    remade = _remade(pair, variable)
    if remade and _agree(pair, held, _held(remade.b, variable)):
        return True  # a cache
    if _changes_every_step(pair, variable):
        if remade:
            return _agree(remade, _held(remade.a, variable), _held(remade.b, variable))
        return _is_fresh(pair.timeline, pair.index, variable)
    renewals = _scheduled_renewals(pair.straight, variable)
    if not renewals:
        return False
    is_plain_copy = _is_fresh(pair.straight, renewals[-1], variable)
    return _is_a_saved_file(pair, variable) or (is_plain_copy and _ignores_the_score(pair.straight, renewals))


def _is_meant_to_last(pair: UpdatePair, variable: str) -> bool:
    """True if the job can read it before it is set again, or if the restart sets it to other old values."""
    if empty_holder(pair.opening.b, variable):
        return True
    # A job can ask an object whether it has something. To read an unbound variable would crash the restart.
    if "." in variable and not _has_other_name(pair, variable) and not _scheduled_renewals(pair.straight, variable):
        return True
    if not (remade := _remade(pair, variable)):
        return False
    right, made = _held(remade.a, variable), _held(remade.b, variable)
    is_wrong = right.keys() == made.keys() and not _agree(remade, right, made)
    return is_wrong and not _is_fresh(remade.timeline, remade.index, variable)


def _has_other_name(pair: UpdatePair, variable: str) -> bool:
    """True if both runs hold the same values in another variable, as in a list that the saved dict leads to too."""
    a, b = _tensors(pair.opening.a), _tensors(pair.opening.b)
    shared = {a[path] for path in a if summaries.same(a[path], b.get(path))}
    return shared.issuperset(_held(pair.a, variable).values())


def _remade(pair: UpdatePair, variable: str) -> UpdatePair | None:
    """The first update in which the restart has it."""
    return next((later for later in pair.later() if _held(later.b, variable)), None)


def _scheduled_renewals(updates: Sequence[Update], variable: str) -> list[int]:
    """The indices at which it is replaced, if that is at even intervals to the end of the run and it never grows."""
    renewals: list[int] = []
    last: Summaries = {}
    for index, update in enumerate(updates):
        held = _held(update, variable)
        if held and last and held.keys() != last.keys():
            return []
        if held and not summaries.all_same(last, held):
            renewals.append(index)
            last = held
    if not renewals:
        return []
    intervals = [new - old for old, new in itertools.pairwise(renewals)] or renewals
    shortest, longest = min(intervals), max(intervals)
    # The probe may see a renewal one update late. One that is left out doubles an interval.
    is_even = longest <= shortest + 2 and longest < 2 * shortest
    return renewals if is_even and len(updates) - renewals[-1] <= longest else []


def _ignores_the_score(updates: Sequence[Update], renewals: list[int]) -> bool:
    """True if the job keeps the best of some score, and no such score got better at every one of the renewals."""
    every = [[updates[index].numbers.get(name) for index in renewals] for name in updates[renewals[0]].numbers]
    scores: list[list[Any]] = [series for series in every if all(isinstance(value, float) for value in series)]
    got_worse = False
    for score, better in itertools.product(scores, (min, max)):
        best = list(itertools.accumulate(score, better))
        if any(other == best for other in scores if other is not score):
            if len(set(best)) == len(best):
                return False
            got_worse |= best != score
    return got_worse


def _is_a_saved_file(pair: UpdatePair, variable: str) -> bool:
    """True for a dict with all that one of the checkpoint's files has."""
    prefix = f"{variable}."
    paths = [path for path in (*pair.a.numbers, *pair.a.arrays, *_tensors(pair.a)) if path.startswith(prefix)]
    entries = {path.removeprefix(prefix).partition(".")[0] for path in paths}
    return any(saved <= entries for saved in pair.runs.inventory.entries)


def _is_fresh(updates: Sequence[Update], index: int, variable: str) -> bool:
    """True if it was copied from the live weights within the last step, and so holds nothing of its own."""
    live = set()
    for update in updates[max(index - 1, 0) : index + 1]:
        trained = summaries.differing(summaries.only(update.weights, update.after), updates[0].weights)
        live |= {summaries.parse(update.weights[name]).samples for name in trained}
    return any(summaries.parse(summary).samples in live for summary in _held(updates[index], variable).values())


def _mirrors_weights(pair: UpdatePair, variable: str) -> bool:
    """True if most of its tensors are near another model's weights, or near trained ones as they were earlier."""
    own = tensor_names(pair.a, [variable])
    known = [summary for name, summary in pair.a.weights.items() if name not in own]
    for update in pair.timeline[pair.index :: -(pair.index // _MOST_UPDATES + 1)]:
        known += update.after.values()
    weights = {summaries.parse(summary).samples for summary in known}
    held = [summaries.parse(summary).samples for summary in _held(pair.a, variable).values()]
    varied = [samples for samples in held if len(set(samples)) > 1]
    votes = [any(_is_near(samples, weight) for weight in weights) for samples in varied[:_MOST_TENSORS]]
    return 2 * sum(votes) > len(votes)


def _is_near(samples: tuple[float, ...], weight: tuple[float, ...]) -> bool:
    """Of all the weights laid flat, only the first element is sampled as a weight's is."""
    if samples[:1] == weight[:1] and not samples[0].is_integer():
        return True
    return len(samples) == len(weight) and math.dist(samples, weight) <= _NEAR * math.hypot(*weight)


def _agree(pair: UpdatePair, a: Summaries, b: Summaries) -> bool:
    """True if these are the same tensors, no further apart than the runs' trained weights explain."""
    apart = summaries.distance(summaries.only(pair.a.weights, pair.a.after), pair.b.weights)
    return a.keys() == b.keys() and summaries.distance(a, b) <= max(pair.runs.tolerance, 10 * apart)


def _changes_every_step(pair: UpdatePair, variable: str) -> bool:
    by_step = {}
    for index in range(max(pair.index - _MOST_UPDATES, 0), min(pair.index + _MOST_UPDATES, len(pair.timeline))):
        if held := _held(pair.timeline[index], variable):
            by_step[pair.runs.steps[index]] = held
    return len(by_step) > 2 and all(summaries.differing(old, new) for old, new in itertools.pairwise(by_step.values()))


def _outermost_absent(update: Update, path: str) -> str:
    """The empty variable on this path, or else the first part of it that the update does not have."""
    present = [*update.numbers, *update.arrays, *update.copies]
    absent = (name for name in _prefixes(path) if not any(_is_within(other, name) for other in present))
    return empty_holder(update, path) or next(absent, path)


def _held(update: Update, variable: str) -> Summaries:
    return {path: summary for path, summary in _tensors(update).items() if _is_within(path, variable)}


def _tensors(update: Update) -> Summaries:
    every = update.weights | update.copies
    return {path: every[name] for path, name in _names(update).items()}


def _names(update: Update) -> dict[str, str]:
    """Each copy's name in the trace, by its path from a variable. The weights of a model that is not trained count."""
    names = {path: path for path in update.copies}
    trained = {name.partition(".")[0] for name in update.after}
    for variable, model in update.models.items():
        if model not in trained:
            names |= {variable + name.removeprefix(model): name for name in update.weights if _is_within(name, model)}
    return names


def _prefixes(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("."), "{}.{}".format))


def _is_within(path: str, variable: str) -> bool:
    return f"{path}.".startswith(f"{variable}.")
