"""Logs that are a list of JSON objects: JSON Lines, a JSON array, Trainer's trainer_state.json."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from samerun.core import words
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.series import MOST_SECONDS, Dropped, Floats, Run, Series, Steps, plain_name
from samerun.logs import limits, numbers
from samerun.logs.arrange import by_step, counted
from samerun.logs.points import NAME_KEYS, build_run, dropped_texts, phase_key, step_among, whole_steps
from samerun.logs.reading import Reading
from samerun.logs.shapes import Column
from samerun.logs.text import lines_of

SUFFIXES = (".jsonl", ".ndjson")

_DEEPEST = 8
_LONGEST_NAME = 1000
_LEAVES = frozenset({float, int, str, list, type(None)})
# These writers keep one series for each name, whatever else a record holds.
_ONE_SERIES_PER_NAME = ("trainer_state", "wandb")

Record = tuple[int, Mapping[str, Any]]
"""A line or position, for messages, and the object there."""


class _JsonColumn(NamedTuple):
    rows: list[int]
    values: list[Any]


def check_size(text: str, file: str) -> None:
    """Refuse JSON with too many values: parsed, it can take 30 times its size. Each follows a `,`, `[` or `{`."""
    limits.VALUES.check(sum(map(text.count, ",[{")), file)


def load_document(text: str, file: str) -> Any:
    check_size(text, file)
    return load_json(text, file)


def load_json(text: str, file: str, line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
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


_DECODER = json.JSONDecoder(object_pairs_hook=_without_conflicts)


def read_lines(text: str, file: str, reading: Reading) -> Run:
    check_size(text, file)
    notes: list[str] = []
    return from_records(_records(text, file, notes), file, "jsonl", reading, notes)


def _records(text: str, file: str, notes: list[str]) -> Iterator[Record]:
    stripped = enumerate(map(str.strip, lines_of(text)), 1)
    lines = ((number, line) for number, line in stripped if line and not line.startswith(("#", "//")))
    for number, line in lines:
        try:
            record = load_json(line.removesuffix(","), file, number)
        except DamageError:
            if line.endswith("}") or next(lines, None):
                raise
            notes.append(f"line {number} is cut short, and was left out")
            return
        if not isinstance(record, dict):
            raise DamageError(f"line {number} is not a JSON object", file=file)
        yield number, record


def read_list(items: list[Any], file: str, format: str, reading: Reading) -> Run:
    if not all(isinstance(item, dict) for item in items):
        raise UnsupportedError("the list holds something other than objects", file=file)
    return from_records(enumerate(items, 1), file, format, reading, [])


def read_trainer_state(state: Mapping[str, Any], file: str, reading: Reading) -> Run:
    history = state["log_history"]
    if not isinstance(history, list):
        raise DamageError("log_history is not a list", file=file)
    run = read_list(history, file, "trainer_state", reading)
    runtime = run.series.get("train_runtime")
    if runtime and 0 < runtime.values[-1] < MOST_SECONDS:
        run.seconds, run.timer = float(runtime.values[-1]), "log"
    return run


def from_records(
    records: Iterable[Record],
    file: str,
    format: str,
    reading: Reading,
    notes: list[str],
    bookkeeping: Collection[str] = (),
) -> Run:
    """`bookkeeping` is as for `build_run`."""
    dropped: list[Dropped] = []
    lines, found = _columns(records, file, notes, dropped)
    step = step_among({name: len(column.rows) for name, column in found.items()}, len(lines), reading.step, file)
    if step and plain_name(step).startswith("epoch") and any(map(_is_fraction, found[step].values)):
        step = None
    if step is None:
        notes.append("no key counts steps, so each series' values are counted (--step names one)")
    else:
        found = _from_first_step(found, step, lines, notes, dropped)
    columns, units = {}, {}
    for name, (rows, values) in _by_phase(found, step, file).items():
        timed = _times(values) if name != step else None
        parsed = _numbers(name, timed[0] if timed else values, lines[rows], reading, name == step, file, notes)
        if parsed is None:
            dropped.append(dropped_texts(name, list(map(str, values))))
        elif timed:
            columns[name], units[name] = Column(np.array(rows), numbers.in_seconds(parsed, timed[1])), "s"
        else:
            columns[name] = Column(np.array(rows), parsed)
    if step is None:
        logged = counted(columns, len(lines), by_shape=format not in _ONE_SERIES_PER_NAME)
        return build_run(file, format, logged, notes, dropped, bookkeeping, units=units)
    if step not in columns:
        raise UnsupportedError(f"{step!r} holds no steps", file=file, fix="Name another key with --step.")
    stepped, counts = columns.pop(step)
    steps = whole_steps(counts, step, file)
    if format in _ONE_SERIES_PER_NAME:
        latest = np.searchsorted(stepped, np.arange(len(lines)), "right") - 1
        logged = {name: Series(steps[latest[rows]], values) for name, (rows, values) in columns.items()}
    else:
        logged = by_step(columns, len(lines), Column(stepped, counts), columns.get("epoch"), notes)
    return build_run(file, format, logged, notes, dropped, bookkeeping, units=units)


def _times(values: list[Any]) -> tuple[list[str], list[str]] | None:
    """The numbers and the units of values such as "44ms"."""
    if not all(type(value) is str for value in values):
        return None
    return numbers.without_time_units(numbers.tidy_all(values))


def _columns(
    records: Iterable[Record], file: str, notes: list[str], dropped: list[Dropped]
) -> tuple[Steps, dict[str, _JsonColumn]]:
    """Each record's line, and the values by name."""
    lines: list[int] = []
    found: dict[str, _JsonColumn] = {}
    nulls = Counter[str]()
    listed: dict[str, list[str]] = {}
    for row, (line, record) in enumerate(records):
        lines.append(line)
        for name, value in _leaves(_by_name(record) if "value" in record else record, "", 0):
            if name not in found:
                found[name] = _JsonColumn([], [])
                limits.SERIES.check(len(found), file)
            rows, values = found[name]
            if value is None:
                nulls[name] += 1
            elif type(value) is list:
                listed.setdefault(name, []).extend(str(item) for item in value if type(item) in (int, float))
            elif rows and rows[-1] == row:
                values[-1] = value
            else:
                rows.append(row)
                values.append(value)
    # A null is no value. But some writers put it for NaN, which a series with few of them suggests.
    rare = [name for name, count in nulls.items() if count <= _count_floats(found[name].values)]
    if rare:
        notes.append(f"nulls were left out, though some writers put null for NaN ({words.some(rare)})")
        dropped += [Dropped("blank", name, nulls[name]) for name in rare]
    dropped += [Dropped("blank", name, count) for name, count in nulls.items() if count == len(lines)]
    lists = [name for name, texts in listed.items() if texts]
    if lists:
        notes.append(f"lists of numbers were left out ({words.some(lists)})")
        dropped += [dropped_texts(name, listed[name]) for name in lists]
    return np.array(lines, np.int64), {name: column for name, column in found.items() if column.rows}


def _count_floats(values: list[Any]) -> int:
    return sum(type(value) is float for value in values)


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def _from_first_step(
    found: dict[str, _JsonColumn], step: str, lines: Steps, notes: list[str], dropped: list[Dropped]
) -> dict[str, _JsonColumn]:
    """The columns without the set-up that precedes the first step. A later record without a step needs a number."""
    if len(found[step].rows) == len(lines):
        return found
    stepped = found[step].rows
    kept = np.zeros(len(lines), bool)
    for rows, values in found.values():
        numeric = [row for row, value in zip(rows, values, strict=True) if not isinstance(value, str)]
        kept[numeric] = True
    kept[: stepped[0]] = kept[stepped] = False
    guessed = list(map(str, lines[kept].tolist()))
    if guessed:
        notes.append(f"records without {step!r} were put at the step before them (record {words.some(guessed)})")
    kept[stepped] = True
    for name, (rows, values) in found.items():
        early = bisect_left(rows, stepped[0])
        if "loss" in name.lower() and early < len(rows):
            dropped.append(dropped_texts(name, list(map(str, values[:early]))))
    columns = {}
    for name, (rows, values) in found.items():
        mask = kept[rows].tolist()
        if any(mask):
            columns[name] = _JsonColumn(list(compress(rows, mask)), list(compress(values, mask)))
    return columns


def _by_phase(found: dict[str, _JsonColumn], step: str | None, file: str) -> dict[str, _JsonColumn]:
    """If a key names each record's phase, its value goes before the other names, as in val/loss."""
    key = phase_key({name: column.values for name, column in found.items()})
    if key is None:
        return found
    prefixes = {row: f"{phase[:_LONGEST_NAME]}/" for row, phase in zip(*found[key], strict=True) if type(phase) is str}
    split = {name: found[name] for name in found if name in (step, "epoch")}
    for name in [name for name in found if name not in split]:
        for row, value in zip(*found[name], strict=True):
            whole = prefixes.get(row, "") + name
            if whole not in split:
                split[whole] = _JsonColumn([], [])
                limits.SERIES.check(len(split), file)
            split[whole].rows.append(row)
            split[whole].values.append(value)
    return split


def _by_name(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """{"name": "loss", "value": 2} is {"loss": 2}."""
    for key in NAME_KEYS:
        if isinstance(record.get(key), str):
            rest = dict(record)
            del rest[key], rest["value"]
            return rest | {record[key]: record["value"]}
    return record


def _leaves(record: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if type(value) is list and len(value) == 1:
            value = value[0]
        if type(value) in _LEAVES and value != "":
            yield prefix + key.strip(), value
        elif isinstance(value, dict) and depth < _DEEPEST and len(prefix) + len(key) < _LONGEST_NAME:
            yield from _leaves(value, f"{prefix}{key}/", depth + 1)


def _numbers(
    name: str, values: list[Any], lines: Steps, reading: Reading, whole: bool, file: str, notes: list[str]
) -> Floats | None:
    """The values as an array, or None if they are text. JSON has no NaN, so writers often quote their numbers."""
    quoted = [i for i, value in enumerate(values) if type(value) is str]
    texts = numbers.tidy_all([values[i] for i in quoted])
    junk = [quoted[i] for i in numbers.not_numbers(texts)]
    if len(junk) > len(values) / 2:
        if len(junk) < len(values):
            notes.append(f"{name!r} was left out: most of its values are text")
        return None
    if junk:
        raise DamageError(f"record {lines[junk[0]]}: {values[junk[0]]!r} in {name!r} is not a number", file=file)
    at = lines[quoted]
    if whole:
        parsed = numbers.parse_steps(texts, at, set(), file)
    else:
        parsed = numbers.parse(texts, at, reading.decimal, set(), file)
    try:
        result = np.array([0 if type(value) is str else value for value in values], np.float64)
    except OverflowError:
        notes.append(f"{name!r} was left out: it holds a number too large for a float")
        return None
    result[quoted] = parsed
    return result
