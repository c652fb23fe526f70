"""What a job printed: its named numbers by step, and the shell's `real` line."""

import re

import numpy as np
from numpy.typing import NDArray

from samerun.core import words
from samerun.core.errors import UnsupportedError
from samerun.core.series import SECONDS_IN, Dropped, Floats, Run
from samerun.logs import counters, numbers, phrasing, shapes
from samerun.logs.points import build_run, dropped_from, dropped_texts
from samerun.logs.printed import Printed
from samerun.logs.reading import Reading
from samerun.logs.shapes import Column, RowShape

SUFFIXES = (".log", ".out", ".txt", ".err", ".stdout")

_LONGEST_LINE = 1 << 14
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_REAL = re.compile(r"^[ \t]*real[ \t]+(?:(\d{1,9})h)?(?:(\d{1,9})m)?[ \t]?(\d{1,9}(?:[.,]\d+)?)s?[ \t]*$", re.I | re.M)
_ELAPSED = re.compile(r"system (?:(\d{1,9}):)?(\d{1,9}):(\d{1,9}(?:[.,]\d+)?)elapsed")
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_BYTES_IN = {"KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "KiB": 2.0**10, "MiB": 2.0**20, "GiB": 2.0**30}


def real_time(text: str) -> float | None:
    """The seconds in the last report of the shell's `time`, or of GNU time."""
    found = _REAL.findall(text) or _ELAPSED.findall(text)
    if not found:
        return None
    hours, minutes, seconds = found[-1]
    return round(int(hours or 0) * 3600 + int(minutes or 0) * 60 + float(seconds.replace(",", ".")), 6) or None


def read(text: str, file: str, reading: Reading) -> Run:
    lines = [line[:_LONGEST_LINE] for line in _COLOUR.sub("", text).removesuffix("\n").split("\n")]
    printed = Printed(lines, file, reading)
    if reading.pattern and not printed.values:
        raise UnsupportedError("no line matches --pattern", file=file)
    notes: list[str] = []
    # Numbers are parsed once it is known which lines are set-up: a dump of the arguments may spell them any way.
    rows = {name: Column(np.sort(column.rows), np.empty(0)) for name, column in printed.values.items()}
    row_shapes = shapes.find_shapes(rows, len(lines), printed.headings)
    steps = _steps(printed, row_shapes.commonest_first, notes)
    dropped = _unnamed(printed, steps, notes)
    columns, printed_units = _columns(printed, ~np.isnan(steps), reading, notes, dropped)
    whole_steps = counters.whole(steps)
    logged, units = {}, {}
    for name, (column, at) in shapes.split(columns, row_shapes, whole_steps).items():
        its_steps, values = whole_steps[columns[column].rows[at]], columns[column].values[at]
        its_units = printed_units[column][at].tolist()
        scaled = _in_one_unit(name, values, its_units, notes)
        if scaled is None:
            dropped.append(dropped_from("not_understood", name, values, its_steps))
            continue
        logged[name] = its_steps, scaled
        if its_units[0] in SECONDS_IN:
            units[name] = its_units[0] if len(set(its_units)) == 1 else "s"
    seconds = real_time("\n".join(line for line in lines if "elapsed" in line or "real" in line.lower()))
    timer = "real" if seconds else None
    return build_run(file, "console", logged, notes, dropped, units=units, seconds=seconds, timer=timer)


def _steps(printed: Printed, row_shapes: list[RowShape], notes: list[str]) -> Floats:
    """Each line's step, or NaN for set-up: what comes before the first step, such as a dump of the arguments."""
    kinds = shapes.with_variants(row_shapes)
    if not printed.step_is_given:
        _choose_counts(printed.counters, kinds)
    steps, main, how = counters.place(printed.counters, row_shapes)
    notes += how
    if printed.step_is_given:
        return steps
    if not len(main):
        steps[:] = 0
        notes.append("no line names a step, so each series' values are counted")
    counted: set[str] = set()
    for shape in kinds:
        is_set_up = len(main) > 0 and shape.rows[-1] < main[0]
        has_count = not np.isnan(printed.counters.counts[shape.rows]).all()
        if is_set_up and not (shape.has_loss and (has_count or len(shape.rows) > 2)):
            steps[shape.rows] = np.nan
        elif shape.names and not has_count and (not len(main) or not _tells_apart(steps[shape.rows])):
            steps[shape.rows] = np.arange(1, len(shape.rows) + 1)
            counted |= shape.names
    if counted and len(main):
        notes.append(f"no step tells these lines apart, so they are counted ({words.some(sorted(counted))})")
    return steps


def _choose_counts(found: counters.Counters, row_shapes: list[RowShape]) -> None:
    """Drop the counts that never change. If no other counts remain, take the epochs as counts."""
    counting = False
    for shape in row_shapes:
        counts = found.counts[shape.rows]
        counts = counts[~np.isnan(counts)]
        if len(counts) > 1 and np.ptp(counts) == 0:
            found.counts[shape.rows] = np.nan
        elif len(counts) > 1:
            counting = True
    if counting:
        return
    for shape in row_shapes:
        epochs = found.epochs[shape.rows]
        is_plain_epoch = np.isnan(found.counts[shape.rows]).all() and not np.isnan(epochs).any()
        if is_plain_epoch and _tells_apart(epochs):
            found.counts[shape.rows] = epochs


def _tells_apart(steps: Floats) -> bool:
    """False for a step that is named now and then, as in "saving at step 500": it would lump values together."""
    changes = np.count_nonzero(np.diff(np.nan_to_num(steps, nan=-1)))
    return bool(2 * (changes + 1) > len(steps))


def _columns(
    printed: Printed, placed: NDArray[np.bool_], reading: Reading, notes: list[str], dropped: list[Dropped]
) -> tuple[dict[str, Column], dict[str, NDArray[np.object_]]]:
    """The numbers on the lines that have a step, and the unit of each."""
    tidied, units = {}, {}
    for name in list(printed.values):
        column = printed.values.pop(name)
        order = np.argsort(column.rows, kind="stable")
        rows, spelt = np.array(column.rows)[order], np.array(column.texts, object)[order]
        kept = placed[rows]
        if kept.any():
            tidied[name] = rows[kept], numbers.tidy_all(spelt[kept].tolist())
            units[name] = np.array(column.units, object)[order][kept]
            if "loss" in name:
                dropped.append(dropped_texts(name, spelt[~kept].tolist()))
    longest = max((len(rows) for rows, _ in tidied.values()), default=0)
    # A rare field, such as `devices: 0,1`, neither decides the decimal mark nor gets the whole log refused.
    usual = set()
    for name, (rows, _) in tidied.items():
        if 2 * len(rows) > longest or "loss" in name or reading.pattern:
            usual.add(name)
    marks = numbers.decimal_marks(*(tidied[name][1] for name in usual))
    columns = {}
    for name, (rows, texts) in tidied.items():
        try:
            columns[name] = Column(rows, numbers.parse(texts, rows + 1, reading.decimal, marks, printed.file))
        except UnsupportedError:
            if name in usual:
                raise
            notes.append(f"{name!r} was left out: its numbers are unclear (--decimal gives the decimal mark)")
            dropped.append(dropped_texts(name, texts))
    return columns, units


def _in_one_unit(name: str, values: Floats, units: list[str], notes: list[str]) -> Floats | None:
    kinds = set(units)
    if kinds <= {"", phrasing.SECONDS_EACH}:
        return np.where(np.array(units) == phrasing.SECONDS_EACH, 1 / values, values)
    if len(kinds) == 1 or kinds <= {"", *_MULTIPLES}:
        return values * [_MULTIPLES.get(unit, 1.0) for unit in units]
    for base, sizes in (("seconds", SECONDS_IN), ("bytes", _BYTES_IN)):
        if kinds <= sizes.keys():
            notes.append(f"{name!r} is printed in several units, and was read as {base}")
            return values * [sizes[unit] for unit in units]
    notes.append(f"{name!r} was left out: it is printed in several units")
    return None


def _unnamed(printed: Printed, steps: Floats, notes: list[str]) -> list[Dropped]:
    rows = np.flatnonzero((printed.unnamed > 0) & ~np.isnan(steps))
    if not len(rows):
        return []
    nonfinite = printed.unnamed_nonfinite[rows]
    fields, first = int(printed.unnamed[rows].sum()), rows[np.argmax(nonfinite > 0)]
    notes.append(f"found no name for {words.count(fields, 'number')}, as on line {first + 1} (--pattern names them)")
    return [Dropped("not_understood", None, fields, int(nonfinite.sum()), int(steps[first]))]
