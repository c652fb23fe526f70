"""Each kind of state against each step: the same, apart by rounding, or different."""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

from samerun.runs import differences, streams
from samerun.runs.diagnosis import Diagnosis
from samerun.runs.differences import TENSORS, Kind
from samerun.runs.pairs import RunPair, UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

_SEVERITY = ("same", "rounding", "differs")
_SAME, _ROUNDING, _DIFFERS = range(3)
_TENSORS: dict[str, Callable[[Update], Summaries]] = {
    "weights": lambda update: update.weights | update.copies,
    "buffers": TENSORS[Kind.BUFFERS],
    "optimizer": lambda update: update.state,
    "scaler": lambda update: update.scaler,
    "gradients": lambda update: update.gradients,
}
_ROWS = ("weights", "buffers", "optimizer", "hyperparameters", "scaler", "rng", "data", "loss", "gradients")


def summarise(runs: RunPair, diagnosis: Diagnosis) -> dict[str, Any]:
    """The fields of one entry of a report's `comparisons`."""
    observation = diagnosis.observation
    blamed: dict[str, int] = {}
    for finding in diagnosis.errors:
        blamed.setdefault(finding.cause, finding.step or 0)
    rows: dict[str, dict[int, int]] = {row: {} for row in _ROWS}
    first_fault = min(blamed.values(), default=math.inf)
    for index in runs.compared:
        for pair in runs.pairs(index):
            for row, differs in _observed(pair, observation.excused):
                level = _level(row, is_faulty=pair.step >= first_fault) if differs else _SAME
                rows[row][pair.step] = max(rows[row].get(pair.step, _SAME), level)
    steps = [runs.steps[index] for index in runs.compared]
    departure = min(blamed.values(), default=observation.rounding.step if observation.rounding else None)
    at = min(blamed.values(), default=steps[0] if steps else 0)
    return {
        "first_step": min(steps, default=None),
        "last_step": max(steps, default=None),
        "departure_step": departure,
        "same": [row for row, cells in rows.items() if cells.get(at) == _SAME and row not in blamed],
        "harmless": diagnosis.harmless,
        "timeline": {row: _spans(cells) for row, cells in rows.items() if cells},
    }


def _level(row: str, *, is_faulty: bool) -> int:
    """Of a row that differs. A stream or an input that does so without being blamed has no effect."""
    if is_faulty:
        return _DIFFERS
    return _SAME if row in ("rng", "data") else _ROUNDING


def _observed(pair: UpdatePair, excused: Container[str]) -> Iterator[tuple[str, bool]]:
    for row, get in _TENSORS.items():
        a, b = get(pair.a), get(pair.b)
        if a or b or row == "optimizer":
            lacking = row == "optimizer" and not a.keys() <= b.keys()
            yield row, lacking or any(n not in excused and not pair.runs.ignored(n) for n in summaries.differing(a, b))
    yield "hyperparameters", bool(differences.settings(pair))
    yield "rng", any(streams.drawn_within(pair, stream) for stream in streams.differing(pair))
    if pair.calls:
        yield "data", bool(summaries.differing(pair.calls[0][0].inputs, pair.calls[0][1].inputs))
    elif pair.a.batch and pair.b.batch:
        yield "data", pair.a.batch.content != pair.b.batch.content
    if pair.losses[0]:
        yield "loss", bool(summaries.differing(*pair.losses))


def _spans(cells: dict[int, int]) -> list[list[Any]]:
    spans: list[list[Any]] = []
    for step, level in cells.items():
        if spans and spans[-1][2] == _SEVERITY[level]:
            spans[-1][1] = step
        else:
            spans.append([step, step, _SEVERITY[level]])
    return spans
