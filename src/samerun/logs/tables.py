"""CSV, TSV and their kin: a column a series, or a row a value."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from samerun.core import words
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.series import Floats, Run, Steps, plain_name
from samerun.logs import numbers
from samerun.logs.points import across_epochs, build_run, step_name, timing_from, whole_steps
from samerun.logs.reading import Reading

SUFFIXES = (".csv", ".tsv", ".tab", ".psv")

_DELIMITERS = ("\t", ";", ",", "|", " ")
_HEADER_WITHIN = 100
_HEAD = 1 << 17
_NO_VALUE = {"", "-", "--", "\u2014", "na", "n/a", "n.a.", "#n/a", "<na>", "null", "none", "nil", "\\n", "?"}
_NAME_COLUMNS = ("tag", "metric", "metric_name", "key", "name", "variable")
_PHASE_COLUMNS = ("split", "phase", "mode", "stage")
_RUN_COLUMNS = ("run", "run_id", "run_name", "run_uuid", "seed")
_RULE = re.compile(r"[-=:+_ ]*")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Column(NamedTuple):
    rows: list[int]
    texts: list[str]


def looks_like_table(text: str) -> bool:
    """For a file whose name does not say: a header that names the step, then numbers."""
    found = _find_header(text, "")
    if found is None or step_name(found[1].cells, None, "") is None:
        return False
    delimiter, header = found
    below = next(row for row in _rows(text[:_HEAD], delimiter, "") if row.line > header.line)
    filled = [cell for cell in below.cells if cell]
    return len(below.cells) == len(header.cells) and 2 * _count_numbers(filled) > len(filled)


def _count_numbers(cells: list[str]) -> int:
    return sum(numbers.is_number(numbers.tidy(cell)) for cell in cells)


def read(text: str, file: str, reading: Reading) -> Run:
    found = _find_header(text, file)
    if found is None:
        raise UnsupportedError("found no header row with numbers below it", file=file, fix="Name the columns.")
    delimiter, header = found
    notes: list[str] = []
    rows = _body(text, delimiter, header, file, notes)
    names = _column_names(header, rows, file)
    step = step_name(names, reading.step, file)
    if step:
        rows = _with_step(rows, names[step], file, notes)
    columns = {name: _column(rows, position) for name, position in names.items()}
    labels = _labels(names, rows, file)
    columns = {name: column for name, column in columns.items() if _is_numeric(name, column, rows, labels, file, notes)}
    marks = numbers.decimal_marks(text for name in columns if name != step for text in columns[name].texts)

    def parse(name: str) -> Floats:
        lines = [rows[i].line for i in columns[name].rows]
        if name == step:
            return numbers.parse_steps(columns[name].texts, lines, marks, file)
        return numbers.parse(columns[name].texts, lines, reading.decimal, marks, file)

    values = {name: parse(name) for name in columns}
    steps = _steps(step, values, columns, len(rows), file, notes)
    logged = {}
    for name, column in columns.items():
        if name != step:
            at = np.array(column.rows)
            for label, kept in _split(name, column, labels):
                logged[label] = steps[at[kept]], values[name][kept]
    clock = next((name for name in logged if plain_name(name) in ("wall_time", "walltime")), None)
    return build_run(file, "table", logged, notes, **(timing_from(*logged[clock]) if clock else {}))


def _rows(text: str, delimiter: str, file: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not all(map(_RULE.fullmatch, cells)):
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        raise DamageError(f"line {reader.line_num}: {error}", file=file) from None


def _find_header(text: str, file: str) -> tuple[str, _Row] | None:
    """The row of names that has numbers below it. One that names the step wins, then the widest."""
    best, best_score = None, (False, False, 0)
    for delimiter in _DELIMITERS:
        try:
            rows = list(islice(_rows(text[:_HEAD], delimiter, file), _HEADER_WITHIN))
        except DamageError:
            continue
        counts = [_count_numbers(row.cells) for row in rows]
        for i, row in enumerate(rows):
            cells = [row.cells[0].lstrip("# "), *row.cells[1:]]
            if counts[i] == 0 and any(counts[i + 1 : i + 3]) and not (delimiter == " " and _has_pairs(cells)):
                width = sum(map(bool, cells))
                has_step = step_name(cells, None, file) is not None and width > 1
                score = (has_step and delimiter != " ", has_step, min(width, max(counts[i + 1 : i + 3])))
                if score > best_score and (has_step or counts[i + 1]):
                    best, best_score = (delimiter, _Row(row.line, cells)), score
    return best


def _has_pairs(cells: list[str]) -> bool:
    return any(mark in cell for cell in cells for mark in ",;:=\t")


def _body(text: str, delimiter: str, header: _Row, file: str, notes: list[str]) -> list[_Row]:
    width, rows = len(header.cells), []
    for row in _rows(text, delimiter, file):
        if row.line <= header.line or row.cells == header.cells or row.cells[0].startswith("#"):
            continue
        if any(row.cells[width:]):
            raise DamageError(
                f"line {row.line} has {len(row.cells)} cells, and the header on line {header.line} has {width}",
                file=file,
                fix="Quote numbers that have a comma in them." if delimiter == "," else None,
            )
        rows.append(row)
    if len(rows) > 1 and not text.endswith("\n") and len(rows[-1].cells) < min(len(row.cells) for row in rows[:-1]):
        notes.append(f"line {rows.pop().line} is cut short, and was left out")
    for row in rows:
        if delimiter == " " and len(row.cells) < width - (not header.cells[-1]):
            raise DamageError(f"line {row.line} has too few cells to tell their columns", file=file)
        row.cells.extend([""] * (width - len(row.cells)))
    return rows


def _column_names(header: _Row, rows: list[_Row], file: str) -> dict[str, int]:
    names: dict[str, int] = {}
    for position, cell in enumerate(header.cells):
        name = " ".join(cell.split())
        if name in names and any(row.cells[position] != row.cells[names[name]] for row in rows):
            raise UnsupportedError(f"line {header.line}: two columns are named {name!r}", file=file)
        if name:
            names.setdefault(name, position)
    return names


def _with_step(rows: list[_Row], position: int, file: str, notes: list[str]) -> list[_Row]:
    """Rows above and below the data may hold units or totals. Among the data, a value without a step is an error."""
    stepped = [i for i, row in enumerate(rows) if numbers.is_number(numbers.tidy(row.cells[position]))]
    if not stepped:
        raise UnsupportedError("the step column holds no numbers", file=file, fix="Name another with --step.")
    left_out = []
    for i in sorted(set(range(len(rows))) - set(stepped)):
        if _count_numbers(rows[i].cells):
            if stepped[0] < i < stepped[-1]:
                cell = rows[i].cells[position]
                raise DamageError(f"line {rows[i].line} has values, but {cell!r} for a step", file=file)
            left_out.append(str(rows[i].line))
    if left_out:
        notes.append(f"rows without a step were left out (line {words.some(left_out)})")
    return [rows[i] for i in stepped]


def _column(rows: list[_Row], position: int) -> _Column:
    texts = [numbers.tidy(row.cells[position]) for row in rows]
    filled = [i for i, text in enumerate(texts) if text not in _NO_VALUE]
    return _Column(filled, [texts[i] for i in filled])


def _labels(names: dict[str, int], rows: list[_Row], file: str) -> dict[str, list[str]]:
    """Per row, the series' name (in a table with a row a value) and the phase."""
    cells = {plain_name(name): position for name, position in names.items()}
    for name in _RUN_COLUMNS:
        if name in cells and 1 < len(runs := {row.cells[cells[name]] for row in rows}) < len(rows):
            raise UnsupportedError(
                f"the table holds {len(runs)} runs, told apart by {name!r}", file=file, fix="Give each run a file."
            )
    wanted = {"name": _NAME_COLUMNS if "value" in cells else (), "phase": _PHASE_COLUMNS}
    labels = {}
    for label, options in wanted.items():
        if name_column := next((name for name in options if name in cells), None):
            labels[label] = [row.cells[cells[name_column]] for row in rows]
    if len(set(labels.get("phase", ()))) < 2:
        labels.pop("phase", None)
    return labels


def _is_numeric(
    name: str, column: _Column, rows: list[_Row], labels: dict[str, list[str]], file: str, notes: list[str]
) -> bool:
    if "name" in labels and plain_name(name) != "value" and step_name([name], None, file) is None:
        return False
    junk = [i for i, text in enumerate(column.texts) if not numbers.is_number(text)]
    if junk and len(junk) <= len(column.texts) / 2:
        raise DamageError(
            f"line {rows[column.rows[junk[0]]].line}: {column.texts[junk[0]]!r} in column {name!r} is not a number",
            file=file,
            fix="Mend the cell, or leave it empty.",
        )
    if junk and any(character.isdigit() for character in column.texts[junk[0]]):
        notes.append(f"column {name!r} was left out: {column.texts[junk[0]]!r} is not a number")
    return bool(column.texts) and not junk


def _steps(
    step: str | None, values: dict[str, Floats], columns: dict[str, _Column], count: int, file: str, notes: list[str]
) -> Steps:
    if step is None or (plain_name(step).startswith("epoch") and (values[step] != np.round(values[step])).any()):
        notes.append("no column counts steps, so rows are counted (--step names one)")
        return np.arange(1, count + 1)
    steps = whole_steps(values[step], step, file)
    epoch = next((name for name in values if plain_name(name) == "epoch" and name != step), None)
    if epoch is None:
        return steps
    epochs = np.full(count, np.nan)
    epochs[columns[epoch].rows] = values[epoch]
    return across_epochs(steps, epochs, notes)


def _split(name: str, column: _Column, labels: dict[str, list[str]]) -> list[tuple[str, slice | list[int]]]:
    if not labels:
        return [(name, slice(None))]
    groups: dict[str, list[int]] = {}
    for i, row in enumerate(column.rows):
        own = labels["name"][row] if "name" in labels and plain_name(name) == "value" else name
        groups.setdefault(f"{labels['phase'][row]}/{own}" if "phase" in labels else own, []).append(i)
    return list(groups.items())
