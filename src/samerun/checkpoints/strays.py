"""Findings about keys: those that were paired by a guess, and those that only one side has."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from samerun.checkpoints.guessing import flags
from samerun.checkpoints.keys import Entry, top_level
from samerun.checkpoints.options import Options
from samerun.core import words
from samerun.core.checkpoint import Tensor
from samerun.core.report import Finding

_MOST_IGNORES = 8


class Strays(NamedTuple):
    """What one side has and the other lacks."""

    entries: list[Entry]
    outside: list[Entry]
    """What lies outside a subtree that we guessed."""
    tied: dict[str, str]
    """Keys among `entries`, each with a paired key under which this side has the same tensor."""
    other_has_values: bool

    @property
    def values_alone(self) -> bool:
        """Whether this side has plain values and the other none at all."""
        return not self.other_has_values and any(not isinstance(entry.item, Tensor) for entry in self.entries)


def renamed_finding(pairs: list[tuple[Entry, Entry]], given: Options, guessed: Options, tensors_only: bool) -> Finding:
    (a, b), first = given.names, pairs[0]
    root_a, root_b = (
        new if new != old else None for old, new in ((given.a_root, guessed.a_root), (given.b_root, guessed.b_root))
    )
    if root_a and root_b:
        message = f"{a}'s subtree {root_a} is {b}'s subtree {root_b}."
    elif root_a or root_b:
        message = f"{b} is the subtree {root_a} of {a}." if root_a else f"{a} is the subtree {root_b} of {b}."
    else:
        message = f"{words.count(len(pairs), 'key')} {'is' if len(pairs) == 1 else 'are'} named otherwise."
    message += f" We paired {a}'s {first[0].original} with {b}'s {first[1].original}"
    message += (f", and {len(pairs) - 1:,} more likewise," if len(pairs) > 1 else "") + " and compared them."
    fix = " ".join(flags(given, guessed) + ["--tensors-only"] * tensors_only)
    return Finding(cause="renamed", message=message, keys=[pair[0].key for pair in pairs], fix=fix)


def crossed_finding(pairs: list[tuple[Entry, Entry]], options: Options) -> Finding:
    a, b = options.names
    moves = words.some([f"{b}'s {y.original} is {a}'s {x.original}" for x, y in pairs])
    message = f"{moves}. That crosses layers or roles, so it is no mere rename."
    return Finding(cause="swapped", message=message, keys=[x.original for x, _ in pairs])


def stray_finding(side: int, strays: Strays, given: Options, guessed: Options) -> Finding:
    name, other = given.names[side], given.names[1 - side]
    sentences, fixes = [], []
    if rest := [entry for entry in strays.entries if entry.key not in strays.tied]:
        sentences.append(f"Only {name} has {rest[0].key if len(rest) == 1 and rest[0].key else _counted(rest)}.")
    if strays.outside:
        keys = top_level(entry.key for entry in strays.outside)
        sentences.append(f"{name} has {_counted(strays.outside)} outside the subtree: {keys}.")
        fixes += flags(given, guessed)
    if strays.tied:
        ties = words.some([f"{key} is tied to {twin}" for key, twin in strays.tied.items()], 2)
        sentences.append(f"In {name}, {ties}. {other} stores a tied weight once.")
        if len(strays.tied) <= _MOST_IGNORES:
            fixes += [shlex.join(["--ignore", key]) for key in strays.tied]
    if strays.values_alone:
        sentences.append(f"{other} has no plain values at all.")
        fixes.append("--tensors-only")
    return Finding(
        cause=("only_a", "only_b")[side],
        message=" ".join(sentences),
        keys=[entry.key for entry in (*strays.entries, *strays.outside)],
        fix=" ".join(fixes) or None,
    )


def _counted(entries: Sequence[Entry]) -> str:
    tensors = sum(isinstance(entry.item, Tensor) for entry in entries)
    counts = ((tensors, "tensor"), (len(entries) - tensors, "plain value"))
    return " and ".join(words.count(number, noun) for number, noun in counts if number)
