"""CSV, TSV and their kin: a column a series, or a row a value."""

import csv
import re
from collections.abc import Iterator
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun.core import words
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.series import Dropped, Floats, Run, plain_name
from samerun.logs import exports, limits, numbers
from samerun.logs.arrange import by_step
from samerun.logs.points import (
    NAME_KEYS,
    build_run,
    dropped_texts,
    phase_key,
    step_among,
    step_name,
    timing_from,
    whole_steps,
)
from samerun.logs.reading import Reading
from samerun.logs.shapes import Column
from samerun.logs.text import lines_of

SUFFIXES = (".csv", ".tsv", ".tab", ".psv")

_DELIMITERS = ("\t", ";", ",", "|", " ")
_HEADER_WITHIN = 100
_HEAD = 1 << 17
_NO_VALUE = {"", "-", "--", "\u2014", "na", "n/a", "n.a.", "#n/a", "<na>", "null", "none", "nil", "\\n", "?"}
_RUN_COLUMNS = ("run", "run_id", "run_name", "run_uuid", "seed")
_RULE = "-=:+_ "


class _Header(NamedTuple):
    line: int
    cells: list[str]


class _Table(NamedTuple):
    lines: NDArray[np.int64]
    cells: dict[str, list[str]]
    """By column, with one for each line."""
    unnamed: list[list[str]]


class _TextColumn(NamedTuple):
    rows: NDArray[np.intp]
    texts: list[str]


def looks_like_table(text: str) -> bool:
    """For a file whose name does not say: a header that names the step, then numbers."""
    found = _find_header(text, "")
    if found is None or step_name(found[1].cells, None, "") is None:
        return False
    delimiter, header = found
    below = next(cells for line, cells in _rows(text[:_HEAD], delimiter, "") if line > header.line)
    filled = [cell for cell in below if cell]
    return len(below) == len(header.cells) and 2 * _count_numbers(filled) > len(filled)


def _count_numbers(cells: list[str]) -> int:
    return sum(numbers.is_number(numbers.tidy(cell)) for cell in cells)


def read(text: str, file: str, reading: Reading) -> Run:
    found = _find_header(text, file)
    if found is None:
        raise UnsupportedError("found no header row with numbers below it", file=file, fix="Name the columns.")
    delimiter, header = found
    notes: list[str] = []
    table = _body(text, delimiter, header, file, notes)
    table = table._replace(cells=exports.wandb_columns(table.cells, reading.run_id, file, notes))
    dropped: list[Dropped] = []
    filled = {name: len(cells) - cells.count("") for name, cells in table.cells.items()}
    step = step_among(filled, len(table.lines), reading.step, file)
    if step:
        table = _with_step(table, step, file, notes, dropped)
    labels = _labels(table, file)
    columns, units = {}, {}
    for name, cells in table.cells.items():
        column = _column(cells)
        timed = numbers.without_time_units(column.texts) if name != step else None
        if timed:
            texts, units[name] = timed
            column = column._replace(texts=texts)
        if _is_numeric(name, column, table, labels, name == step, file, notes):
            columns[name] = column
        elif not column.texts:
            dropped.append(Dropped("blank", name, len(cells)))
        elif "name" not in labels:
            dropped.append(dropped_texts(name, column.texts))
    marks = numbers.decimal_marks(*(columns[name].texts for name in columns if name != step))

    def parse(name: str) -> Floats:
        lines = table.lines[columns[name].rows]
        if name == step:
            return numbers.parse_steps(columns[name].texts, lines, marks, file)
        parsed = numbers.parse(columns[name].texts, lines, reading.decimal, marks, file)
        return numbers.in_seconds(parsed, units[name]) if name in units else parsed

    values = {name: parse(name) for name in columns}
    count = len(table.lines)
    steps = _steps(step, values, count, file, notes)
    columns.pop(step or "", None)
    if not labels:
        dropped += _blanks(columns, steps, notes)
    labelled: dict[str, Column] = {}
    for name, column in columns.items():
        groups = _split(name, column, labels)
        limits.SERIES.check(len(labelled) + len(groups), file)
        for label, kept in groups:
            labelled[label] = Column(column.rows[kept], values[name][kept])
    epochs = [Column(columns[name].rows, values[name]) for name in columns if plain_name(name) == "epoch"]
    logged = by_step(labelled, count, Column(np.arange(count), steps), epochs[0] if epochs else None, notes)
    clock = next((name for name in logged if plain_name(name) in ("wall_time", "walltime")), None)
    timing = timing_from(*logged[clock]) if clock else {}
    return build_run(file, "table", logged, notes, dropped, units=dict.fromkeys(units, "s"), **timing)


def _blanks(columns: dict[str, _TextColumn], steps: Floats, notes: list[str]) -> list[Dropped]:
    """The empty cells of columns that most rows have. A row with a rarer column is of another kind, and has none."""
    usual = [name for name, column in columns.items() if 2 * len(column.rows) > len(steps)]
    expected = np.ones(len(steps), bool)
    for name in columns.keys() - usual:
        expected[columns[name].rows] = False
    blanks = []
    for name in usual:
        empty = expected.copy()
        empty[columns[name].rows] = False
        if empty.any():
            blanks.append(Dropped("blank", name, int(empty.sum()), step=int(steps[empty][0])))
    if blanks:
        counts = words.some([f"{blank.series}: {blank.fields:,}" for blank in blanks])
        notes.append(f"empty cells were left out, though some writers save NaN that way ({counts})")
    return blanks


def _rows(text: str, delimiter: str, file: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines_of(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if "".join(cells).strip(_RULE):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DamageError(f"line {reader.line_num}: {error}", file=file) from None


def _find_header(text: str, file: str) -> tuple[str, _Header] | None:
    """The row of names that has numbers below it. One that names the step wins, then the widest."""
    best, best_score = None, (False, False, 0)
    for delimiter in _DELIMITERS:
        try:
            rows = list(islice(_rows(text[:_HEAD], delimiter, file), _HEADER_WITHIN))
        except DamageError:
            continue
        counts = [_count_numbers(cells) for _, cells in rows]
        for i, (line, cells) in enumerate(rows):
            cells = [cells[0].lstrip("# "), *cells[1:]]
            if counts[i] or (delimiter == " " and _has_pairs(cells)):
                continue
            numbers_below = max(counts[i + 1 : i + 3], default=0)  # a row of units may come between
            if not numbers_below:
                continue
            width = sum(map(bool, cells))
            has_step = step_name(cells, None, file) is not None and width > 1
            score = (has_step and delimiter != " ", has_step, min(width, numbers_below))
            if score > best_score and (has_step or counts[i + 1]):
                best, best_score = (delimiter, _Header(line, cells)), score
    return best


def _has_pairs(cells: list[str]) -> bool:
    """True if words that were split at spaces hold another delimiter, or are `name: value` pairs."""
    return not set("".join(cells)).isdisjoint(",;:=\t")


def _body(text: str, delimiter: str, header: _Header, file: str, notes: list[str]) -> _Table:
    width = len(header.cells)
    limits.SERIES.check(width, file)
    # Before any row is cut up, since one row can hold them all.
    if text.count(delimiter) > limits.VALUES.most:
        gaps = re.finditer(" +" if delimiter == " " else re.escape(delimiter), text)
        limits.VALUES.check(sum(1 for _ in islice(gaps, limits.VALUES.most + 1)), file)
    lines, widths, flat = [], [], list[str]()
    for line, cells in _rows(text, delimiter, file):
        if line <= header.line or cells == header.cells or cells[0].startswith("#"):
            continue
        lines.append(line)
        widths.append(len(cells))
        if len(cells) != width:
            if any(cells[width:]):
                raise DamageError(
                    f"line {line} has {len(cells)} cells, and the header on line {header.line} has {width}",
                    file=file,
                    fix="Quote numbers that have a comma in them." if delimiter == "," else None,
                )
            cells = cells[:width] + [""] * (width - len(cells))
            limits.VALUES.check(len(flat) + width, file)
        flat += cells
    limits.VALUES.check(len(flat), file)
    if len(lines) > 1 and not text.endswith("\n") and widths[-1] < min(widths[:-1]):
        notes.append(f"line {lines.pop()} is cut short, and was left out")
        del widths[-1], flat[-width:]
    named_width = width if header.cells[-1] else width - 1
    if delimiter == " " and min(widths, default=width) < named_width:
        raise DamageError(f"line {lines[widths.index(min(widths))]} has too few cells to tell their columns", file=file)
    table = _Table(np.array(lines, np.int64), {}, [])
    for position, cell in enumerate(header.cells):
        name, cells = " ".join(cell.split()), flat[position::width]
        if not name:
            table.unnamed.append(cells)
        elif table.cells.setdefault(name, cells) != cells:
            raise UnsupportedError(f"line {header.line}: two columns are named {name!r}", file=file)
    return table


def _with_step(table: _Table, step: str, file: str, notes: list[str], dropped: list[Dropped]) -> _Table:
    """The table without the rows of units or totals around its data. Among the data, a row with no step raises."""
    stepless = numbers.not_numbers(numbers.tidy_all(table.cells[step]))
    if len(stepless) == len(table.lines):
        raise UnsupportedError("the step column holds no numbers", file=file, fix="Name another with --step.")
    if not stepless:
        return table
    stepped = np.ones(len(table.lines), bool)
    stepped[stepless] = False
    first, last = np.flatnonzero(stepped)[[0, -1]].tolist()
    left_out, texts = [], []
    for i in stepless:
        row = [cells[i] for cells in (*table.cells.values(), *table.unnamed)]
        if _count_numbers(row):
            if first < i < last:
                cell = table.cells[step][i]
                raise DamageError(f"line {table.lines[i]} has values, but {cell!r} for a step", file=file)
            left_out.append(str(table.lines[i]))
            texts += row
    if left_out:
        notes.append(f"rows without a step were left out (line {words.some(left_out)})")
        dropped.append(dropped_texts(None, texts))
    kept = {name: list(compress(cells, stepped.tolist())) for name, cells in table.cells.items()}
    return _Table(table.lines[stepped], kept, [])


def _column(cells: list[str]) -> _TextColumn:
    texts = numbers.tidy_all(cells)
    filled = [text not in _NO_VALUE for text in texts]
    return _TextColumn(np.flatnonzero(filled), list(compress(texts, filled)))


def _labels(table: _Table, file: str) -> dict[str, list[str]]:
    """Per row, the series' name (in a table with a row a value) and the phase."""
    cells = {plain_name(name): column for name, column in table.cells.items()}
    for name in _RUN_COLUMNS:
        runs = set(cells.get(name, ()))
        if 1 < len(runs) < len(table.lines):
            raise UnsupportedError(
                f"the table holds {len(runs)} runs, told apart by {name!r}", file=file, fix="Give each run a file."
            )
    name_key = next((name for name in NAME_KEYS if name in cells and "value" in cells), None)
    keys = {"name": name_key, "phase": phase_key(cells)}
    return {label: cells[key] for label, key in keys.items() if key}


def _is_numeric(
    name: str,
    column: _TextColumn,
    table: _Table,
    labels: dict[str, list[str]],
    is_step: bool,
    file: str,
    notes: list[str],
) -> bool:
    if is_step:
        return True
    if "name" in labels and plain_name(name) != "value" and step_name([name], None, file) is None:
        return False
    junk = numbers.not_numbers(column.texts)
    if not junk:
        return bool(column.texts)
    if len(junk) <= len(column.texts) / 2:
        raise DamageError(
            f"line {table.lines[column.rows[junk[0]]]}: {column.texts[junk[0]]!r} in column {name!r} is not a number",
            file=file,
            fix="Mend the cell, or leave it empty.",
        )
    if any(character.isdigit() for character in column.texts[junk[0]]):
        notes.append(f"column {name!r} was left out: {column.texts[junk[0]]!r} is not a number")
    return False


def _steps(step: str | None, values: dict[str, Floats], count: int, file: str, notes: list[str]) -> Floats:
    if step is None or (plain_name(step).startswith("epoch") and (values[step] != np.round(values[step])).any()):
        notes.append("no column counts steps, so rows are counted (--step names one)")
        return np.arange(1.0, count + 1)
    return whole_steps(values[step], step, file).astype(float)


def _split(name: str, column: _TextColumn, labels: dict[str, list[str]]) -> list[tuple[str, slice | list[int]]]:
    """The series in a column, each with its positions there. Without `labels`, the column is one series."""
    if not labels:
        return [(name, slice(None))]
    groups: dict[str, list[int]] = {}
    names = labels.get("name") if plain_name(name) == "value" else None
    for i, row in enumerate(column.rows.tolist()):
        own = names[row] if names else name
        label = f"{labels['phase'][row]}/{own}" if "phase" in labels else own
        groups.setdefault(label, []).append(i)
    return list(groups.items())
