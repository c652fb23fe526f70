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


class Unmatched(NamedTuple):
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
    a, b = given.names
    root_a = guessed.a_root if guessed.a_root != given.a_root else None
    root_b = guessed.b_root if guessed.b_root != given.b_root else None
    if root_a and root_b:
        message = f"{a}'s subtree {root_a} is {b}'s subtree {root_b}."
    elif root_a:
        message = f"{b} is the subtree {root_a} of {a}."
    elif root_b:
        message = f"{a} is the subtree {root_b} of {b}."
    else:
        message = f"{words.count(len(pairs), 'key is', 'keys are')} named otherwise."
    first_a, first_b = pairs[0]
    message += f" We paired {a}'s {first_a.original} with {b}'s {first_b.original}"
    if len(pairs) > 1:
        message += f", and {len(pairs) - 1:,} more likewise,"
    message += " and compared them."
    fixes = flags(given, guessed)
    if tensors_only:
        fixes.append("--tensors-only")
    return Finding(cause="renamed", message=message, keys=[pair[0].key for pair in pairs], fix=" ".join(fixes))


def crossed_finding(pairs: list[tuple[Entry, Entry]], options: Options) -> Finding:
    a, b = options.names
    moves = words.some([f"{b}'s {y.original} is {a}'s {x.original}" for x, y in pairs])
    message = f"{moves}. That crosses layers or roles, so it is no mere rename."
    return Finding(cause="swapped", message=message, keys=[x.original for x, _ in pairs])


def unmatched_finding(side: int, unmatched: Unmatched, given: Options, guessed: Options) -> Finding:
    name, other = given.names[side], given.names[1 - side]
    sentences, fixes = [], []
    rest = [entry for entry in unmatched.entries if entry.key not in unmatched.tied]
    if rest:
        what = rest[0].key if len(rest) == 1 and rest[0].key else _counted(rest)
        sentences.append(f"Only {name} has {what}.")
    if unmatched.outside:
        keys = top_level(entry.key for entry in unmatched.outside)
        sentences.append(f"{name} has {_counted(unmatched.outside)} outside the subtree: {keys}.")
        fixes += flags(given, guessed)
    if unmatched.tied:
        ties = words.some([f"{key} is tied to {original}" for key, original in unmatched.tied.items()], 2)
        sentences.append(f"In {name}, {ties}. {other} stores a tied weight once.")
        if len(unmatched.tied) <= _MOST_IGNORES:
            fixes += [shlex.join(["--ignore", key]) for key in unmatched.tied]
    if unmatched.values_alone:
        sentences.append(f"{other} has no plain values at all.")
        fixes.append("--tensors-only")
    return Finding(
        cause=("only_a", "only_b")[side],
        message=" ".join(sentences),
        keys=[entry.key for entry in (*unmatched.entries, *unmatched.outside)],
        fix=" ".join(fixes) or None,
    )


def _counted(entries: Sequence[Entry]) -> str:
    tensors = sum(isinstance(entry.item, Tensor) for entry in entries)
    counts = ((tensors, "tensor"), (len(entries) - tensors, "plain value"))
    return " and ".join(words.count(number, noun) for number, noun in counts if number)
