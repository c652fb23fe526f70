"""Tensors and values that differ, gathered into one finding for each cause."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from samerun.checkpoints.guessing import without_common_ending
from samerun.checkpoints.options import Options
from samerun.checkpoints.pair import Explanation, comparer_for
from samerun.checkpoints.tensors import Outcome, relative_distance
from samerun.core import words
from samerun.core.report import Finding

_MOST_STORIES = 2


Told = dict[Outcome, tuple[Explanation, ...]]


def explanations(outcomes: Sequence[Outcome], options: Options) -> Told:
    """Each tensor that differs, with the cause for its elements and then, if that does not tell it, for its dtype."""
    unequal = [o for o in outcomes if (o.explanation or o.a.dtype != o.b.dtype) and not o.measurement.damage]
    casts = {(o.a.dtype, o.b.dtype): text for o in unequal if (text := _cast_named(o.explanation))}
    told: Told = {}
    for outcome in unequal:
        found = (outcome.explanation,) if outcome.explanation else ()
        told[outcome] = found
        if outcome.a.dtype != outcome.b.dtype and not _cast_named(outcome.explanation):
            # Ones and zeros survive a cast, and belong with the tensors that did not.
            cast = casts.get((outcome.a.dtype, outcome.b.dtype)) if not found and not options.tolerant else None
            told[outcome] += (Explanation("cast", cast) if cast else _retyped(outcome, options),)
    return told


def _cast_named(explanation: Explanation | None) -> str | None:
    if explanation is None:
        return None
    return explanation.text.partition(",")[0] if explanation.cause == "cast" else explanation.cast


def is_tolerated(outcome: Outcome, options: Options) -> bool:
    """Whoever gives a tolerance asks about numbers, so another float type within it is only a warning."""
    if not options.tolerant or outcome.explanation:
        return False
    return outcome.measurable and comparer_for(outcome.a.dtype, outcome.b.dtype).inexact


def tensor_findings(told: Told, options: Options) -> list[Finding]:
    by_cause = defaultdict(list)
    for outcome, found in told.items():
        for explanation in found:
            by_cause[explanation.cause].append((outcome, explanation))
    findings = []
    for cause, members in by_cause.items():
        outcomes, files = [outcome for outcome, _ in members], {explanation.file for _, explanation in members}
        findings.append(
            Finding(
                cause=cause,
                severity="warning" if all(is_tolerated(outcome, options) for outcome in outcomes) else "error",
                message=_message(cause, members, options),
                keys=[outcome.key for outcome in outcomes],
                file=files.pop() if len(files) == 1 else None,
                fix=_tolerance(outcomes) if cause == "rounding" else None,
            )
        )
    return findings


def value_finding(values: list[dict[str, Any]], options: Options) -> Finding:
    (a, b), first = options.names, values[0]
    x, y = words.contrast(first["a"], first["b"])
    message = f"{first['key']} is {x} in {a} and {y} in {b}"
    if len(values) > 1:
        message = f"{len(values):,} plain values differ; {message}"
    return Finding(cause="value", message=f"{message}.", keys=[value["key"] for value in values])


def _retyped(outcome: Outcome, options: Options) -> Explanation:
    text = f"the dtype is {outcome.a.dtype.name} in {options.names[0]} and {outcome.b.dtype.name} in {options.names[1]}"
    if outcome.measurable and not outcome.explanation:
        text += ", with values within the tolerance" if is_tolerated(outcome, options) else ", with the same values"
    return Explanation("dtype", text)


def _message(cause: str, members: list[tuple[Outcome, Explanation]], options: Options) -> str:
    if cause == "swapped":
        return _swaps([outcome for outcome, _ in members], options)
    if cause == "changed" and len(members) > 1:
        sizes = [relative_distance(outcome) for outcome, _ in members]
        message = f"{len(members):,} tensors hold other values, in no pattern that we know"
        if known := sorted([size for size in sizes if size is not None and math.isfinite(size)]):
            median, most = known[len(known) // 2], known[-1]
            key = max(outcome.key for (outcome, _), size in zip(members, sizes, strict=True) if size == most)
            message += f". The relative L2 distance is {median:.2g} at the median and {most:.2g} at most, in {key}"
        return f"{message}."
    keys = defaultdict(list)
    for outcome, explanation in members:
        keys[explanation.text].append(outcome.key)
    stories = sorted(keys.items(), key=lambda story: -len(story[1]))
    sentences = [
        f"In {words.count(len(each), 'tensor') if len(each) > 1 else each[0] or 'the tensor'}, {text}."
        for text, each in stories[:_MOST_STORIES]
    ]
    if rest := sum(len(each) for _, each in stories[_MOST_STORIES:]):
        sentences.append(
            f"{words.count(rest, 'more tensor differs', 'more tensors differ')} in this way, with other details."
        )
    return " ".join(sentences)


def _swaps(outcomes: list[Outcome], options: Options) -> str:
    """Tensors that moved together are named by what they have in common: `layers.3`."""
    a, b = options.names
    moves = [(outcome.key, outcome.original or "") for outcome in outcomes]
    parents = [tuple(map(".".join, without_common_ending(*(tuple(k.split(".")) for k in move)))) for move in moves]
    counts = Counter(parents)
    clauses = {
        f"{b}'s {parent[0]} is {a}'s {parent[1]} ({counts[parent]:,} tensors)"
        if counts[parent] > 1 and all(parent)
        else f"{b}'s {move[0]} is {a}'s {move[1]}": None
        for move, parent in zip(moves, parents, strict=True)
    }
    return words.some(list(clauses)) + "."


def _tolerance(outcomes: list[Outcome]) -> str:
    """Flags that accept this noise."""
    rtol = max(comparer_for(outcome.a.dtype, outcome.b.dtype).noise for outcome in outcomes)
    atol = max(outcome.measurement.figures.excess for outcome in outcomes if outcome.measurement.figures)
    return f"--rtol {_rounded_up(rtol)}" + (f" --atol {_rounded_up(2 * atol)}" if atol else "")


def _rounded_up(number: float) -> str:
    exponent = math.floor(math.log10(number))
    return f"{float(f'{math.floor(number / 10.0**exponent) + 1}e{exponent}'):g}"
