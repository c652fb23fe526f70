"""Tensors and values that differ, gathered into one finding for each cause."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from samerun.checkpoints.guessing import without_common_ending
from samerun.checkpoints.options import Options
from samerun.checkpoints.pair import Explanation, comparer_for
from samerun.checkpoints.tensors import TensorOutcome, relative_distance
from samerun.core import words
from samerun.core.report import Finding

_MOST_SENTENCES = 2

Explained = dict[TensorOutcome, tuple[Explanation, ...]]


def explanations(outcomes: Sequence[TensorOutcome], options: Options) -> Explained:
    """Each tensor that differs, with the cause for its elements and then, if that names no cast, for its dtype."""
    unequal, casts = [], {}
    for outcome in outcomes:
        own = outcome.explanation
        if outcome.measurement.damage or (not own and outcome.a.dtype == outcome.b.dtype):
            continue
        unequal.append(outcome)
        if own and own.cast:
            casts[outcome.a.dtype, outcome.b.dtype] = own.cast
    explained: Explained = {}
    for outcome in unequal:
        own = outcome.explanation
        explained[outcome] = (own,) if own else ()
        if outcome.a.dtype == outcome.b.dtype or (own and own.cast):
            continue
        cast = casts.get((outcome.a.dtype, outcome.b.dtype))
        if cast and not own and not options.tolerant:
            # Ones and zeros survive a cast, and belong with the tensors that did not.
            explained[outcome] += (Explanation("cast", cast),)
        else:
            explained[outcome] += (_retyped(outcome, options),)
    return explained


def is_tolerated(outcome: TensorOutcome, options: Options) -> bool:
    """True if only the float type differs, and the values are within a given tolerance. That is only a warning."""
    if not options.tolerant or outcome.explanation:
        return False
    return outcome.measurable and comparer_for(outcome.a.dtype, outcome.b.dtype).inexact


def tensor_findings(explained: Explained, options: Options) -> list[Finding]:
    by_cause = defaultdict(list)
    for outcome, found in explained.items():
        for explanation in found:
            by_cause[explanation.cause].append((outcome, explanation))
    findings = []
    for cause, members in by_cause.items():
        outcomes = [outcome for outcome, _ in members]
        files = {explanation.file for _, explanation in members}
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


def _retyped(outcome: TensorOutcome, options: Options) -> Explanation:
    text = f"the dtype is {outcome.a.dtype.name} in {options.names[0]} and {outcome.b.dtype.name} in {options.names[1]}"
    if outcome.measurable and not outcome.explanation:
        text += ", with values within the tolerance" if is_tolerated(outcome, options) else ", with the same values"
    return Explanation("dtype", text)


def _message(cause: str, members: list[tuple[TensorOutcome, Explanation]], options: Options) -> str:
    if cause == "swapped":
        return _swaps([outcome for outcome, _ in members], options)
    if cause == "changed" and len(members) > 1:
        return _many_changed([outcome for outcome, _ in members])
    keys_by_text = defaultdict(list)
    for outcome, explanation in members:
        keys_by_text[explanation.text].append(outcome.key)
    commonest_first = sorted(keys_by_text.items(), key=lambda group: -len(group[1]))
    sentences = []
    for text, keys in commonest_first[:_MOST_SENTENCES]:
        subject = words.count(len(keys), "tensor") if len(keys) > 1 else keys[0] or "the tensor"
        sentences.append(f"In {subject}, {text}.")
    rest = sum(len(keys) for _, keys in commonest_first[_MOST_SENTENCES:])
    if rest:
        differ = words.count(rest, "more tensor differs", "more tensors differ")
        sentences.append(f"{differ} in this way, with other details.")
    return " ".join(sentences)


def _many_changed(outcomes: list[TensorOutcome]) -> str:
    message = f"{len(outcomes):,} tensors hold other values, in no pattern that we know."
    sizes = list(map(relative_distance, outcomes))
    known = sorted([size for size in sizes if size is not None and math.isfinite(size)])
    if not known:
        return message
    median, most = known[len(known) // 2], known[-1]
    key = max(outcome.key for outcome, size in zip(outcomes, sizes, strict=True) if size == most)
    return f"{message} The relative L2 distance is {median:.2g} at the median and {most:.2g} at most, in {key}."


def _swaps(outcomes: list[TensorOutcome], options: Options) -> str:
    """Tensors that moved together are named by what they have in common: `layers.3`."""
    a, b = options.names
    moves = [(outcome.key, outcome.original or "") for outcome in outcomes]
    parents = [_parents(*move) for move in moves]
    counts = Counter(parents)
    clauses = []
    for move, parent in zip(moves, parents, strict=True):
        if counts[parent] > 1 and all(parent):
            clauses.append(f"{b}'s {parent[0]} is {a}'s {parent[1]} ({counts[parent]:,} tensors)")
        else:
            clauses.append(f"{b}'s {move[0]} is {a}'s {move[1]}")
    return words.some(list(dict.fromkeys(clauses))) + "."


def _parents(first: str, second: str) -> tuple[str, str]:
    """Two keys without their common ending."""
    x, y = without_common_ending(tuple(first.split(".")), tuple(second.split(".")))
    return ".".join(x), ".".join(y)


def _tolerance(outcomes: list[TensorOutcome]) -> str:
    """Flags that accept this noise."""
    rtol = max(comparer_for(outcome.a.dtype, outcome.b.dtype).noise for outcome in outcomes)
    atol = max(outcome.measurement.figures.excess for outcome in outcomes if outcome.measurement.figures)
    return f"--rtol {_rounded_up(rtol)}" + (f" --atol {_rounded_up(2 * atol)}" if atol else "")


def _rounded_up(number: float) -> str:
    """The next number above this one that has one significant digit."""
    exponent = math.floor(math.log10(number))
    digit = math.floor(number / 10.0**exponent) + 1
    rounded = float(f"{digit}e{exponent}")
    return f"{rounded:g}"
