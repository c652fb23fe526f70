"""What a job printed: `name: value` and `name=value`, or the user's patterns, and the shell's `real` line."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samerun.core.errors import UnsupportedError
from samerun.core.series import LARGEST_STEP, SECONDS_IN, Floats, Run, Steps
from samerun.logs import limits, numbers, phrasing
from samerun.logs.points import across_epochs, build_run
from samerun.logs.reading import Reading

SUFFIXES = (".log", ".out", ".txt", ".err", ".stdout")

_LONGEST_LINE = 1 << 14
_SHORTEST_LINE = 32  # searching a shorter one costs no less
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_REAL = re.compile(r"^[ \t]*real[ \t]+(?:(\d{1,9})h)?(?:(\d{1,9})m)?[ \t]?(\d{1,9}(?:[.,]\d+)?)s?[ \t]*$", re.I | re.M)
_ELAPSED = re.compile(r"system (?:(\d{1,9}):)?(\d{1,9}):(\d{1,9}(?:[.,]\d+)?)elapsed")
_NONFINITE = re.compile(r"(?<![^\W_])(?:nan|inf(?:inity)?)\b", re.IGNORECASE)
_STAND_IN = "7.07070707"
_GROUPED = re.compile(r"[,._](?=\d{3}\b)")
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


class _Column(NamedTuple):
    """One name's numbers as tidied text, with the line and the unit of each."""

    lines: Steps
    texts: list[str]
    units: list[str]


@dataclass
class _Printed:
    """A column as it is gathered, in any order."""

    lines: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)

    def add(self, lines: Sequence[int], texts: Sequence[str], unit: str = "") -> None:
        self.lines += lines
        self.texts += texts
        self.units += [unit] * len(lines)

    def from_line(self, first: int) -> _Column:
        lines = np.array(self.lines, np.int64)
        order = np.argsort(lines, kind="stable")
        order = order[lines[order] >= first]
        texts, units = (np.array(each, object)[order].tolist() for each in (self.texts, self.units))
        return _Column(lines[order], numbers.tidy_all(texts), units)


@dataclass
class _Said:
    file: str
    steps: _Printed = field(default_factory=_Printed)
    epochs: _Printed = field(default_factory=_Printed)
    values: dict[str, _Printed] = field(default_factory=lambda: defaultdict(_Printed))
    stepped: bool = False
    seconds: float | None = None
    count: int = 0

    def add(self, name: str, lines: Sequence[int], texts: Sequence[str], unit: str = "") -> None:
        self.values[name].add(lines, texts, unit)
        self.count += len(lines)
        limits.VALUES.check(self.count, self.file)
        limits.SERIES.check(len(self.values), self.file)


def real_time(text: str) -> float | None:
    """The seconds in the last report of the shell's `time`, or of GNU time."""
    found = _REAL.findall(text) or _ELAPSED.findall(text)
    if not found:
        return None
    hours, minutes, seconds = found[-1]
    return round(int(hours or 0) * 3600 + int(minutes or 0) * 60 + float(seconds.replace(",", ".")), 6) or None


def read(text: str, file: str, reading: Reading) -> Run:
    said = _search(text, file, reading)
    steps = said.steps.from_line(0)
    # What comes before the first step is set-up, such as a dump of the arguments.
    first = int(steps.lines.min(initial=LARGEST_STEP)) if said.stepped else 0
    columns = ((name, said.values.pop(name).from_line(first)) for name in list(said.values))
    found = {name: column for name, column in columns if column.texts}
    if reading.pattern and not found:
        raise UnsupportedError("no line matches --pattern", file=file)
    notes = [] if said.stepped else ["no line names a step, so each series' values are counted"]
    epochs = np.full(len(steps.lines), np.nan)
    epochs[np.searchsorted(steps.lines, said.epochs.lines)] = list(map(float, said.epochs.texts))
    counted = across_epochs(_steps(steps, file), epochs, notes)
    marks = numbers.decimal_marks(*(entry.texts for entry in found.values()))
    logged, units = {}, {}
    for name, entry in found.items():
        values = numbers.parse(entry.texts, entry.lines, reading.decimal, marks, file)
        if (scale := _unit_scale(name, entry.units, notes)) is not None:
            rows = np.searchsorted(steps.lines, entry.lines, "right") - 1
            logged[name] = counted[rows] if said.stepped else np.arange(1, len(values) + 1), values * scale
            if entry.units[0] in SECONDS_IN:
                units[name] = entry.units[0] if len(set(entry.units)) == 1 else "s"
    timer = "real" if said.seconds else None
    return build_run(file, "console", logged, notes, units=units, seconds=said.seconds, timer=timer)


def _search(text: str, file: str, reading: Reading) -> _Said:
    lines = [line[:_LONGEST_LINE] for line in _COLOUR.sub("", text).removesuffix("\n").split("\n")]
    patterns, said = [re.compile(pattern) for pattern in reading.pattern], _Said(file)
    for pattern in patterns:
        _by_pattern(said, lines, pattern)
    said.stepped = any("step" in pattern.groupindex for pattern in patterns)
    if not said.stepped:
        said.stepped = _by_phrasing(said, lines, reading.step, with_values=not patterns)
    said.seconds = real_time("\n".join(line for line in lines if "elapsed" in line or "real" in line.lower()))
    return said


def _by_phrasing(said: _Said, lines: list[str], step_name: str | None, *, with_values: bool) -> bool:
    """Lines of one phrasing have everything at the same places. Returns whether the log counts steps."""
    alike: dict[str, list[int]] = {}
    size = 0
    for number, phrase in enumerate(map(phrasing.phrasing, lines), 1):
        if phrase not in alike:
            limits.WORDING.check(size := size + max(len(phrase), _SHORTEST_LINE), said.file)
            alike[phrase] = []
        alike[phrase].append(number)
    counter = phrasing.counter({phrase: len(at) for phrase, at in alike.items()}, step_name)
    for phrase, at in alike.items():
        group = [lines[number - 1] for number in at]
        step, rest = phrasing.step(phrase, counter)
        if step:
            said.steps.add(at, [line[step] for line in group])
            if epoch := phrasing.epoch(phrase):
                said.epochs.add(at, [line[epoch] for line in group])
        for phase, name, value, unit in phrasing.pairs(rest) if with_values else ():
            if "0" not in phrase[name]:
                said.add((phase + phrase[name]).lower(), at, [line[value] for line in group], unit)
                continue
            # Names such as top1 and top5 share a phrasing.
            named = defaultdict(list)
            for number, line in zip(at, group, strict=True):
                named[line[name]].append(number)
            for own, its in named.items():
                said.add((phase + own).lower(), its, [lines[number - 1][value] for number in its], unit)
    return counter is not None


def _by_pattern(said: _Said, lines: list[str], pattern: re.Pattern[str]) -> None:
    found = {name: _Printed() for name in pattern.groupindex}
    count = said.count
    for number, line in enumerate(lines, 1):
        for groups in _groups(line, pattern):
            for name, text in groups.items():
                if text:
                    found[name].lines.append(number)
                    found[name].texts.append(text)
                    count += name != "step"
        limits.VALUES.check(count, said.file)
    steps = found.pop("step", _Printed())
    # A line has one step: the first that matches.
    taken = set(said.steps.lines)
    first = {n: text.strip() for n, text in zip(steps.lines[::-1], steps.texts[::-1], strict=True) if n not in taken}
    said.steps.add(list(first), list(first.values()))
    for number in first:
        if "epoch" in (line := lines[number - 1]).lower() and (epoch := phrasing.epoch(line)):
            said.epochs.add([number], [line[epoch]])
    for name, entry in found.items():
        texts = [text.rstrip(",;") for text in numbers.tidy_all(entry.texts)]
        if junk := numbers.not_numbers(texts):
            number, text = entry.lines[junk[0]], entry.texts[junk[0]]
            raise UnsupportedError(f"line {number}: --pattern gives {name} {text!r}, not a number", file=said.file)
        said.add(name, entry.lines, texts)


def _groups(line: str, pattern: re.Pattern[str]) -> list[dict[str, str]]:
    """People write patterns for digits, and those would pass over the very lines on which the loss is NaN."""
    if found := [match.groupdict("") for match in pattern.finditer(line)]:
        return found
    lower = line.lower()
    if not (("nan" in lower or "inf" in lower) and (word := _NONFINITE.search(line))):
        return []
    matches = pattern.finditer(_NONFINITE.sub(_STAND_IN, line))
    return [{name: text.replace(_STAND_IN, word[0]) for name, text in m.groupdict("").items()} for m in matches]


def _steps(column: _Column, file: str) -> Steps:
    steps = []
    for number, text in zip(column.lines.tolist(), column.texts, strict=True):
        digits = text if text.isdecimal() else _GROUPED.sub("", text)
        if not (digits.isdecimal() and len(digits) < 20 and (step := int(digits)) < LARGEST_STEP):
            raise UnsupportedError(f"line {number}: {text!r} is not a step", file=file)
        steps.append(step)
    return np.array(steps, np.int64)


def _unit_scale(name: str, units: list[str], notes: list[str]) -> Floats | float | None:
    kinds = set(units)
    if len(kinds) == 1:
        return _MULTIPLES.get(units[0], 1.0)
    if kinds <= {"", *_MULTIPLES}:
        return np.array([_MULTIPLES.get(unit, 1.0) for unit in units])
    if kinds <= SECONDS_IN.keys():
        notes.append(f"{name!r} is printed in several units, and was read as seconds")
        return np.array([SECONDS_IN[unit] for unit in units])
    notes.append(f"{name!r} was left out: it is printed in several units")
    return None
