"""Comparing pairs of tensors, and explaining each one that differs."""

import functools
import heapq
import itertools
import math
from collections import Counter
from concurrent.futures import Executor
from typing import Any, NamedTuple

import msgspec

from samerun.checkpoints.duplicates import Candidate, find_duplicates
from samerun.checkpoints.explain import explain
from samerun.checkpoints.maps import mismatch_map
from samerun.checkpoints.measure import UNMEASURED, Measurement, identical, measure
from samerun.checkpoints.options import Options
from samerun.checkpoints.order import reshaped, transposed
from samerun.checkpoints.pair import Explanation, Sources, TensorPair
from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError
from samerun.core.progress import progress
from samerun.core.reader import units
from samerun.core.work import run_units

_MOST_MAPS = 200
_VAGUE = ("changed", "rounding", "zeroed")
"""Causes that give way to `swapped`."""


class TensorOutcome(msgspec.Struct, eq=False, gc=False):
    key: str
    a: Tensor
    b: Tensor
    measurement: Measurement = UNMEASURED
    explanation: Explanation | None = None
    """Why the shapes or the elements differ. None if they do not."""
    original: str | None = None
    """The key under which A has what B has here."""
    map: dict[str, Any] | None = None

    @property
    def measurable(self) -> bool:
        a, b = self.a, self.b
        return a.shape == b.shape and (a.dtype == b.dtype or "opaque" not in (a.dtype.kind, b.dtype.kind))

    @property
    def differs(self) -> bool:
        """True if the shapes or the elements differ."""
        return bool(self.explanation or self.measurement.evidence) or self.a.shape != self.b.shape

    def candidate(self, side: int) -> Candidate:
        return Candidate(self.key, (self.a, self.b)[side], self.measurement.heads[side])


class _Question(NamedTuple):
    tensors: tuple[Tensor, Tensor]
    measurement: Measurement
    wants_map: bool


def compare_tensors(
    sources: Sources, outcomes: list[TensorOutcome], options: Options, executor: Executor | None
) -> None:
    """Fill in each outcome, of which only the key and the two tensors are known so far."""
    measurable = [outcome for outcome in outcomes if outcome.measurable]
    measured = measure(sources, [(outcome.a, outcome.b) for outcome in measurable], options, executor)
    for outcome, measurement in zip(measurable, measured, strict=True):
        outcome.measurement, outcome.explanation = measurement, measurement.explanation
    _explain_rest(sources, outcomes, options, executor)
    _find_swaps(sources, outcomes, options, executor)


def relative_distance(outcome: TensorOutcome) -> float | None:
    figures = outcome.measurement.figures
    return figures.rel_l2 if figures and outcome.a.dtype.kind != "opaque" else None


def _severity(outcome: TensorOutcome) -> float:
    distance = relative_distance(outcome) or 0.0
    return math.inf if math.isnan(distance) else distance


def _explain_rest(sources: Sources, outcomes: list[TensorOutcome], options: Options, executor: Executor | None) -> None:
    """Explain the tensors that `measure` did not, and map those that differ most."""
    differing = [outcome for outcome in outcomes if outcome.differs]
    mapped = set(heapq.nlargest(_MOST_MAPS, differing, _severity) if options.maps else ())
    pending = [outcome for outcome in differing if not outcome.explanation or outcome in mapped]
    questions = [_Question((outcome.a, outcome.b), outcome.measurement, outcome in mapped) for outcome in pending]
    work = functools.partial(_answer_unit, sources, options)
    waiting = iter(pending)
    threads = max(source.readers for source in sources)
    with progress("explaining", sum(question.tensors[0].nbytes for question in questions)) as advance:
        batches = units(questions, lambda question: question.tensors)
        for unit, answers in run_units(work, batches, threads=threads, executor=executor):
            for answer, outcome in zip(answers, waiting, strict=False):
                if isinstance(answer, DamageError):
                    outcome.measurement = Measurement(outcome.measurement.heads, damage=answer)
                    outcome.explanation = None
                else:
                    outcome.explanation, outcome.map = answer
            advance(sum(question.tensors[0].nbytes for question in unit))


_Answer = tuple[Explanation | None, dict[str, Any] | None] | DamageError


def _answer_unit(sources: Sources, options: Options, unit: list[_Question]) -> list[_Answer]:
    return [_answer(TensorPair.of(sources, *question.tensors, options), question) for question in unit]


def _answer(pair: TensorPair, question: _Question) -> _Answer:
    found = question.measurement
    try:
        if pair.tensors[0].shape != pair.tensors[1].shape:
            return transposed(pair) or reshaped(pair), None
        explanation = explain(pair, found.evidence, found.heads) if found.evidence else found.explanation
        return explanation, mismatch_map(pair) if question.wants_map else None
    except DamageError as error:
        return error


def _find_swaps(sources: Sources, outcomes: list[TensorOutcome], options: Options, executor: Executor | None) -> None:
    """Give the cause `swapped` to each tensor of B that A has under another key."""
    vague = [outcome for outcome in outcomes if outcome.explanation and outcome.explanation.cause in _VAGUE]
    heads_in_a = {outcome.measurement.heads[0] for outcome in outcomes} if vague else set()
    moved = []
    for outcome in vague:
        head_a, head_b = outcome.measurement.heads
        if head_b != head_a and head_b in heads_in_a:
            moved.append(outcome)
    if not moved:
        return
    # Keys that collide when joined could not be told apart here.
    counts = Counter(outcome.key for outcome in outcomes)
    suspects = {outcome.key: outcome for outcome in vague if counts[outcome.key] == 1}
    sought = [outcome.candidate(1) for outcome in moved if outcome.key in suspects]
    originals = find_duplicates(sources, [outcome.candidate(0) for outcome in outcomes], sought, executor)
    originals |= _moved_the_other_way(sources, suspects, originals, executor)
    a, b = options.names
    for key, original in originals.items():
        suspects[key].original = original
        suspects[key].explanation = Explanation("swapped", f"{b}'s {key} is {a}'s {original}")


def _moved_the_other_way(
    sources: Sources, suspects: dict[str, TensorOutcome], originals: dict[str, str], executor: Executor | None
) -> dict[str, str]:
    """More keys with their originals. A tensor of one value counts as moved only if it changed places with another."""
    trials = []
    for key, original in originals.items():
        if original not in suspects or original in originals:
            continue
        vacated, displaced = suspects[key], suspects[original]
        if (vacated.a.dtype, vacated.a.shape) == (displaced.b.dtype, displaced.b.shape):
            trials.append((vacated, displaced))
    confirmed = identical(sources, [(vacated.a, displaced.b) for vacated, displaced in trials], executor)
    return {displaced.key: vacated.key for vacated, displaced in itertools.compress(trials, confirmed)}
