"""Pairing the models of two runs. A class may have been renamed, and a copy in only one run shifts the numbers."""

import itertools
from typing import TypeVar

from msgspec.structs import replace

from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

T = TypeVar("T")


def aligned(a: Update, b: Update) -> Update:
    """`b`, with each model under the name of its counterpart in `a`."""
    names = counterparts(a, b)
    return _renamed(b, names) if names else b


def counterparts(a: Update, b: Update) -> dict[str, str]:
    """The models of `b` that have another name in `a`. Models are alike if their weights have the same paths."""
    if a.weights.keys() == b.weights.keys() and a.after.keys() == b.after.keys():
        return {}  # two that changed places are then a fault, and keep their names
    ours, theirs = _models(a), _models(b)
    names: dict[str, str] = {}
    for paths in {frozenset(model) for model in ours.values()}:
        x, y = ({name: model for name, model in side.items() if model.keys() == paths} for side in (ours, theirs))
        if (x.keys(), x.keys() & _trained(a)) != (y.keys(), y.keys() & _trained(b)):
            names |= _matched(x, y, _trained(a), _trained(b))
    return {old: new for old, new in names.items() if old != new}


def _trained(update: Update) -> set[str]:
    return {name.partition(".")[0] for name in update.after}


def _models(update: Update) -> dict[str, Summaries]:
    found: dict[str, Summaries] = {}
    for name, summary in (update.weights or update.buffers).items():
        model, _, path = name.partition(".")
        found.setdefault(model, {})[path] = summary
    return found


def _matched(
    a: dict[str, Summaries], b: dict[str, Summaries], trained_a: set[str], trained_b: set[str]
) -> dict[str, str]:
    def unlikeness(pair: tuple[str, ...]) -> tuple[bool, bool, float, bool]:
        x, y = a[pair[0]], b[pair[1]]
        other_role = (pair[0] in trained_a) != (pair[1] in trained_b)
        return (
            not summaries.all_same(x, y),
            other_role,
            summaries.distance(x, y),
            pair[0] != pair[1],
        )

    names: dict[str, str] = {}
    for new, old in sorted(itertools.product(a, b), key=unlikeness):
        if old not in names and new not in names.values():
            names[old] = new
    spare = [name for name in b if name not in a]
    return names | dict(zip((name for name in b if name not in names), spare, strict=False))


def _renamed(update: Update, names: dict[str, str]) -> Update:
    def new(name: str) -> str:
        model, dot, path = name.partition(".")
        return names.get(model, model) + dot + path

    def keyed(items: dict[str, T]) -> dict[str, T]:
        return {new(name): item for name, item in items.items()}

    calls = [
        replace(call, module=new(call.module), buffers=keyed(call.buffers), evaluating=list(map(new, call.evaluating)))
        for call in update.calls
    ]
    optimizer, bracket, first_weight = update.optimizer.partition("(")
    fields = ("weights", "buffers", "state", "gradients", "after", "state_after")
    return replace(
        update,
        optimizer=optimizer + bracket + new(first_weight),
        ties={new(name): new(first) for name, first in update.ties.items()},
        evaluating=list(map(new, update.evaluating)),
        calls=calls,
        models={variable: new(model) for variable, model in update.models.items()},
        carried=update.carried and keyed(update.carried),
        **{field: keyed(getattr(update, field)) for field in fields},
    )
