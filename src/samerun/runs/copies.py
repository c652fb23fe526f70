"""Variables in which the straight run keeps a copy of the weights, such as the best so far, and the restart none."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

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
    mirrors_weights: bool
    """False if it has only their shapes."""


def lacking(runs: RunPair) -> list[Lacking]:
    """Each variable once, for the lowest rank that lacks it."""
    if not runs.restart:
        return []
    found: dict[str, Lacking] = {}
    # In JAX a copy that was just taken is the weights' own arrays, and shows only in the next update.
    for pair in runs.pairs(runs.offset) + runs.pairs(runs.offset + 1):
        absent = _tensors(pair.a).keys() - _tensors(pair.b).keys()
        for variable in sorted({_outermost_absent(pair.opening.b, path) for path in absent}):
            if variable not in found and not runs.ignored(variable) and _is_lost(pair, variable):
                found[variable] = Lacking(variable, pair.opening, _mirrors_weights(pair, variable))
    return list(found.values())


def tensor_names(update: Update, variables: Iterable[str]) -> set[str]:
    """The names, among the update's `copies` and `weights`, of all that these variables hold."""
    return {name for variable in variables for path, name in _names(update).items() if _is_within(path, variable)}


def empty_holder(update: Update, path: str) -> str | None:
    """The variable on this path that is None, zero or an empty collection, if there is one."""
    return next((name for name in _prefixes(path) if update.numbers.get(name, True) in (None, 0, EMPTY)), None)


def _is_lost(pair: UpdatePair, variable: str) -> bool:
    """A variable that the job made ready is meant to last. One that is merely unbound must come back wrong."""
    held = _held(pair.a, variable)
    # After an earlier kill the reference is a restart too, and may still hold the checkpoint that it loaded.
    if not _held(pair.in_straight_run, variable) or _is_the_checkpoint(pair, variable):
        return False
    is_ready = empty_holder(pair.opening.b, variable) is not None
    remade = next((later for later in pair.later() if _held(later.b, variable)), None)
    if remade is None:  # the restart may have ended before its second step
        return is_ready and not (_is_fresh(pair, held) and _changes_every_step(pair, variable))
    made = _held(remade.b, variable)
    if made.keys() == held.keys() and _agree(pair, held, made):
        return False  # a cache
    right = _held(remade.a, variable)
    is_right = made.keys() == right.keys() and _agree(remade, right, made)
    if is_ready:
        return not (is_right and _changes_every_step(pair, variable))
    return made.keys() == right.keys() and not is_right and not _is_fresh(remade, right)


def _is_fresh(pair: UpdatePair, held: Summaries) -> bool:
    """True if these were copied from the live weights within the last step, and so hold nothing of their own."""
    live = set()
    for update in pair.timeline[max(pair.index - 1, 0) : pair.index + 1]:
        trained = summaries.differing(summaries.only(update.weights, update.after), pair.timeline[0].weights)
        live |= {summaries.parse(update.weights[name]).samples for name in trained}
    return any(summaries.parse(summary).samples in live for summary in held.values())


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


def _is_the_checkpoint(pair: UpdatePair, variable: str) -> bool:
    """True for the dict that was just saved: the files have each of its entries, and not only weights are in it."""
    keys, prefix = pair.runs.inventory.keys, f"{variable}."
    others = {path.removeprefix(prefix) for path in (*pair.a.numbers, *pair.a.arrays) if path.startswith(prefix)}
    paths = others | {path.removeprefix(prefix) for path in _held(pair.a, variable)}
    entries = {path.partition(".")[0] for path in paths}
    return entries <= {key.partition(".")[0] for key in keys} and not (others & entries).isdisjoint(keys)


def _agree(pair: UpdatePair, a: Summaries, b: Summaries) -> bool:
    """True if these are no further apart than the runs' trained weights explain."""
    apart = summaries.distance(summaries.only(pair.a.weights, pair.a.after), pair.b.weights)
    return summaries.distance(a, b) <= max(pair.runs.tolerance, 10 * apart)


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
