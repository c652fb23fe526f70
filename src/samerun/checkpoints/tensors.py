"""From pairs of tensors to the story of each one that differs."""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samerun.checkpoints.evidence import Evidence
from samerun.checkpoints.explain import explain
from samerun.checkpoints.maps import mismatch_map
from samerun.checkpoints.measure import Measurement, Sources, measure
from samerun.checkpoints.options import Options
from samerun.checkpoints.order import reshaped, transposed
from samerun.checkpoints.pair import Explanation, Pair
from samerun.checkpoints.twins import Marked, find_twins
from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError
from samerun.core.progress import progress
from samerun.core.reader import units
from samerun.core.work import run_units

_MOST_MAPS = 200
_VAGUE = ("changed", "rounding", "zeroed")
"""Causes that give way to `swapped`."""


@dataclass(slots=True)
class Outcome:
    key: str
    a: Tensor
    b: Tensor
    measurement: Measurement = field(default_factory=Measurement)
    explanation: Explanation | None = None
    """Why the shapes or the elements differ. None if they do not."""
    twin: str | None = None
    """The key under which A has what B has here."""
    map: dict[str, Any] | None = None

    @property
    def measurable(self) -> bool:
        a, b = self.a, self.b
        return a.shape == b.shape and (a.dtype == b.dtype or "opaque" not in (a.dtype.kind, b.dtype.kind))

    def marked(self, side: int) -> Marked:
        return Marked(self.key, (self.a, self.b)[side], self.measurement.heads[side])


class _Question(NamedTuple):
    tensors: tuple[Tensor, Tensor]
    measurement: Measurement
    wants_map: bool


def compare_tensors(
    sources: Sources, pairs: Sequence[tuple[str, Tensor, Tensor]], options: Options, executor: Executor | None
) -> list[Outcome]:
    outcomes = [Outcome(*pair) for pair in pairs]
    measurable = [outcome for outcome in outcomes if outcome.measurable]
    found = measure(sources, [(outcome.a, outcome.b) for outcome in measurable], options, executor)
    for outcome, measurement in zip(measurable, found, strict=True):
        outcome.measurement = measurement
    differing = [o for o in outcomes if o.a.shape != o.b.shape or (o.measurement.differs and not o.measurement.damage)]
    _explain_all(sources, differing, options, executor)
    _find_swaps(sources, outcomes, options, executor)
    return outcomes


def statistics(outcome: Outcome, options: Options) -> dict[str, float | None]:
    """Over the whole tensor, with `rel_l2` relative to A. None where elements cannot be set side by side."""
    names = ("mismatched", "max_abs", "l1", "l2", "rel_l2", "cosine", *(() if options.norm is None else ("norm",)))
    figures: dict[str, float | None] = dict.fromkeys(names)
    if outcome.measurement.slabs:
        evidence = outcome.measurement.evidence(options.norm)
        figures["mismatched"] = evidence.differences.mismatched
        if outcome.a.dtype.kind != "opaque":
            figures.update(zip(names[1:], _figures(evidence), strict=False))
    return figures


def _figures(evidence: Evidence) -> tuple[float, ...]:
    found = evidence.differences
    if found.nonfinite_a or found.nonfinite_b:
        distance = math.nan if found.nans else math.inf
        return distance, distance, distance, math.nan if found.nonfinite_a else distance, math.nan, distance
    l2, size_a, size_b = math.sqrt(found.dd), math.sqrt(found.aa), math.sqrt(found.bb)
    relative = l2 / size_a if size_a else math.inf if l2 else 0.0
    cosine = min(max(found.ab / size_a / size_b, -1.0), 1.0) if size_a and size_b else math.nan
    return found.max_abs, found.l1, l2, relative, cosine, evidence.norm


def _distance(outcome: Outcome, options: Options) -> float:
    distance = statistics(outcome, options)["rel_l2"] or 0.0
    return math.inf if math.isnan(distance) else distance


def _explain_all(sources: Sources, differing: list[Outcome], options: Options, executor: Executor | None) -> None:
    worst = heapq.nlargest(_MOST_MAPS * options.maps, differing, lambda outcome: _distance(outcome, options))
    mapped = set(map(id, worst))
    questions = [_Question((o.a, o.b), o.measurement, id(o) in mapped) for o in differing]
    work, waiting = functools.partial(_answer_unit, sources, options), iter(differing)
    threads = max(source.readers for source in sources)
    with progress("explaining", sum(question.tensors[0].nbytes for question in questions)) as advance:
        batches = units(questions, lambda question: question.tensors)
        for unit, answers in run_units(work, batches, threads=threads, executor=executor):
            for answer, outcome in zip(answers, waiting, strict=False):
                if isinstance(answer, DamageError):
                    outcome.measurement.damage = answer
                else:
                    outcome.explanation, outcome.map = answer
            advance(sum(question.tensors[0].nbytes for question in unit))


_Answer = tuple[Explanation, dict[str, Any] | None] | DamageError


def _answer_unit(sources: Sources, options: Options, unit: list[_Question]) -> list[_Answer]:
    return [_answer(Pair(sources, question.tensors, options), question) for question in unit]


def _answer(pair: Pair, question: _Question) -> _Answer:
    try:
        if pair.tensors[0].shape != pair.tensors[1].shape:
            return transposed(pair) or reshaped(pair), None
        return explain(pair, question.measurement), mismatch_map(pair) if question.wants_map else None
    except DamageError as error:
        return error


def _find_swaps(sources: Sources, outcomes: list[Outcome], options: Options, executor: Executor | None) -> None:
    # Keys that collide when joined could not be told apart here.
    counts = Counter(outcome.key for outcome in outcomes)
    suspects = {o.key: o for o in outcomes if counts[o.key] == 1 and o.explanation and o.explanation.cause in _VAGUE}
    sought = [o.marked(1) for o in suspects.values() if len(set(o.measurement.heads)) > 1]
    if not sought:
        return
    twins = find_twins(sources, [o.marked(0) for o in outcomes], sought, executor)
    # A tensor of one value has no twin by itself, but it does if it took the place of one that took its own.
    back = [(suspects[key], suspects[twin]) for key, twin in twins.items() if twin in suspects and twin not in twins]
    back = [(x, y) for x, y in back if (x.a.dtype, x.a.shape) == (y.b.dtype, y.b.shape)]
    found = measure(sources, [(x.a, y.b) for x, y in back], Options(), executor)
    twins |= {y.key: x.key for (x, y), each in zip(back, found, strict=True) if not each.differs and not each.damage}
    for key, twin in twins.items():
        suspects[key].twin = twin
        suspects[key].explanation = Explanation("swapped", f"{options.names[1]}'s {key} is {options.names[0]}'s {twin}")
