"""Logs that are a list of JSON objects: JSON Lines, a JSON array, Trainer's trainer_state.json."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from samerun.core import words
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.series import Run, plain_name
from samerun.logs import numbers
from samerun.logs.points import across_epochs, build_run, step_name, whole_steps
from samerun.logs.reading import Reading

SUFFIXES = (".jsonl", ".ndjson")

_DEEPEST = 8
_NAME_KEYS = ("tag", "metric", "name", "key")
_PHASE_KEYS = ("split", "phase", "mode", "stage")

Record = tuple[int, Mapping[str, Any]]
"""A line or position, for messages, and the object there."""
_Row = tuple[int, dict[str, Any]]


def load_json(text: str, file: str, line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        raise DamageError(f"line {line + error.lineno - 1} is not valid JSON: {error.msg}", file=file) from None
    except ValueError as error:
        raise DamageError(f"line {line}: {error}", file=file) from None
    except RecursionError:
        raise UnsupportedError(f"line {line}: the JSON is nested too deeply", file=file) from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if repr(found[key]) != repr(value):
                raise ValueError(f"an object gives {key!r} two values")
    return found


def read_lines(text: str, file: str, reading: Reading) -> Run:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith(("#", "//"))]
    records, notes = [], []
    for number, line in lines:
        try:
            record = load_json(line.removesuffix(","), file, number)
        except DamageError:
            if number != lines[-1][0] or line.endswith("}"):
                raise
            notes.append(f"line {number} is cut short, and was left out")
            continue
        if not isinstance(record, dict):
            raise DamageError(f"line {number} is not a JSON object", file=file)
        records.append((number, record))
    return from_records(records, file, "jsonl", reading, notes)


def read_list(items: list[Any], file: str, format: str, reading: Reading) -> Run:
    if not all(isinstance(item, Mapping) for item in items):
        raise UnsupportedError("the list holds something other than objects", file=file)
    return from_records(enumerate(items, 1), file, format, reading, [])


def read_trainer_state(state: Mapping[str, Any], file: str, reading: Reading) -> Run:
    history = state["log_history"]
    if not isinstance(history, list):
        raise DamageError("log_history is not a list", file=file)
    run = read_list(history, file, "trainer_state", reading)
    if (runtime := run.series.get("train_runtime")) and 0 < runtime.values[-1] < math.inf:
        run.seconds, run.timer = float(runtime.values[-1]), "log"
    return run


def from_records(records: Iterable[Record], file: str, format: str, reading: Reading, notes: list[str]) -> Run:
    rows = [(line, dict(_leaves(_by_name(record), "", 0))) for line, record in records]
    rows = _without_nulls(rows, notes)
    step = step_name(dict.fromkeys(name for _, row in rows for name in row), reading.step, file)
    if step and plain_name(step).startswith("epoch") and any(_is_fraction(row.get(step)) for _, row in rows):
        step = None
    if step is None:
        notes.append("no key counts steps, so each series' values are counted (--step names one)")
    else:
        rows = _with_step(rows, step, notes)
    phase = next((key for key in _PHASE_KEYS if len({str(row[key]) for _, row in rows if key in row}) > 1), None)
    found: dict[str, tuple[list[int], list[Any]]] = {}
    for i, (_, row) in enumerate(rows):
        prefix = f"{row[phase]}/" if phase and isinstance(row.get(phase), str) else ""
        for name, value in row.items():
            at, values = found.setdefault(name if name in (step, "epoch") else prefix + name, ([], []))
            at.append(i)
            values.append(value)
    columns = {}
    for name, (at, values) in found.items():
        parsed = _numbers(name, values, [rows[i][0] for i in at], reading, name == step, file, notes)
        if parsed is not None:
            columns[name] = np.array(at), parsed
    if step is None:
        return build_run(file, format, {n: (np.arange(1, len(v) + 1), v) for n, (_, v) in columns.items()}, notes)
    if step not in columns:
        raise UnsupportedError(f"{step!r} holds no steps", file=file, fix="Name another key with --step.")
    steps = whole_steps(columns.pop(step)[1], step, file)
    if "epoch" in columns:
        epochs = np.full(len(rows), np.nan)
        epochs[columns["epoch"][0]] = columns["epoch"][1]
        steps = across_epochs(steps, epochs, notes)
    return build_run(file, format, {name: (steps[at], values) for name, (at, values) in columns.items()}, notes)


def _without_nulls(rows: list[_Row], notes: list[str]) -> list[_Row]:
    """A null is no value. But some writers put it for NaN, which a series with few of them suggests."""
    nulls = Counter(name for _, row in rows for name, value in row.items() if value is None)
    if not nulls:
        return rows
    numeric = Counter(name for _, row in rows for name, value in row.items() if isinstance(value, float))
    if rare := [name for name, count in nulls.items() if count <= numeric[name]]:
        notes.append(f"nulls were left out, though some writers put null for NaN ({words.some(rare)})")
    return [(line, {name: value for name, value in row.items() if value is not None}) for line, row in rows]


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def _with_step(rows: list[_Row], step: str, notes: list[str]) -> list[_Row]:
    """What precedes the first step is set-up. Later, a record without a step belongs to the last one."""
    kept: list[_Row] = []
    guessed = []
    for line, row in rows:
        if step in row:
            kept.append((line, row))
        elif kept and any(not isinstance(value, str) for value in row.values()):
            kept.append((line, {**row, step: kept[-1][1][step]}))
            guessed.append(str(line))
    if guessed:
        notes.append(f"records without {step!r} were put at the step before them (record {words.some(guessed)})")
    return kept


def _by_name(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """{"name": "loss", "value": 2} is {"loss": 2}."""
    if "value" in record and (key := next((key for key in _NAME_KEYS if isinstance(record.get(key), str)), None)):
        return {**{k: v for k, v in record.items() if k not in (key, "value")}, record[key]: record["value"]}
    return record


def _leaves(record: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if value is None or isinstance(value, int | float | str):
            if not isinstance(value, bool) and value != "":
                yield prefix + str(key).strip(), value
        elif isinstance(value, Mapping) and depth < _DEEPEST:
            yield from _leaves(value, f"{prefix}{key}/", depth + 1)


def _numbers(
    name: str, values: list[Any], lines: list[int], reading: Reading, whole: bool, file: str, notes: list[str]
) -> Any:
    """The values as an array, or None if they are text. JSON has no NaN, so writers often quote their numbers."""
    quoted = {i: numbers.tidy(value) for i, value in enumerate(values) if isinstance(value, str)}
    junk = [i for i, text in quoted.items() if not numbers.is_number(text)]
    if len(junk) > len(values) / 2:
        if len(junk) < len(values):
            notes.append(f"{name!r} was left out: most of its values are text")
        return None
    if junk:
        raise DamageError(f"record {lines[junk[0]]}: {values[junk[0]]!r} in {name!r} is not a number", file=file)
    texts, at = list(quoted.values()), [lines[i] for i in quoted]
    parsed = (
        numbers.parse_steps(texts, at, set(), file) if whole else numbers.parse(texts, at, reading.decimal, set(), file)
    )
    try:
        result = np.array([0 if isinstance(value, str) else value for value in values], np.float64)
    except OverflowError:
        notes.append(f"{name!r} was left out: it holds a number too large for a float")
        return None
    result[list(quoted)] = parsed
    return result
