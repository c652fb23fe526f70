"""The counters and numbers on each line of a console log, as text: found by phrasing, or by the user's patterns."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from samerun.core.errors import UnsupportedError
from samerun.core.series import LARGEST_STEP
from samerun.logs import limits, numbers, phrasing
from samerun.logs.counters import Counters
from samerun.logs.reading import Reading

_SHORTEST_LINE = 32  # searching a shorter one costs no less
_NONFINITE = re.compile(rf"(?<![^\W_]){numbers.NONFINITE_WORD}", re.IGNORECASE)
_STAND_IN = "7.07070707"
_ROUNDED = re.compile(r"\d+(?:\.\d+)?(?:e\+\d+|[km])")
_GROUPED = re.compile(r"[,._](?=\d{3}\b)")


@dataclass
class Texts:
    """One name's numbers, with the row and the unit of each, in any order."""

    rows: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)


class Printed:
    def __init__(self, lines: list[str], file: str, reading: Reading) -> None:
        self.lines, self.file = lines, file
        self.counters = Counters.none(len(lines))
        self.headings = [""] * len(lines)
        self.values: dict[str, Texts] = defaultdict(Texts)
        self.unnamed = np.zeros(len(lines), np.int64)
        """How many numbers on each line have no name."""
        self.unnamed_nonfinite = np.zeros(len(lines), np.int64)
        self._count = 0
        patterns = [re.compile(pattern) for pattern in reading.pattern]
        self.step_is_given = any("step" in pattern.groupindex for pattern in patterns)
        for pattern in patterns:
            self._by_pattern(pattern)
        if not self.step_is_given:
            self._by_phrasing(reading.step, with_values=not patterns)

    def _add(self, name: str, rows: Sequence[int], texts: Sequence[str], unit: str = "") -> None:
        column = self.values[name]
        column.rows += rows
        column.texts += texts
        column.units += [unit] * len(rows)
        self._count += len(rows)
        limits.VALUES.check(self._count, self.file)
        limits.SERIES.check(len(self.values), self.file)

    def _by_phrasing(self, step_name: str | None, *, with_values: bool) -> None:
        """Lines of one phrasing have everything at the same places."""
        alike: dict[str, list[int]] = {}
        size = 0
        for row, line in enumerate(map(phrasing.phrasing, self.lines)):
            if line not in alike:
                size += max(len(line), _SHORTEST_LINE)
                limits.WORDING.check(size, self.file)
                alike[line] = []
            alike[line].append(row)
        wanted = phrasing.counter_named(re.escape(phrasing.phrasing(step_name))) if step_name else None
        self.step_is_given = wanted is not None and any(map(wanted.search, alike))
        for line, rows in alike.items():
            phrase = phrasing.parse(line, wanted if self.step_is_given else None)
            self._add_counters(phrase, rows)
            if with_values:
                self._add_fields(phrase, line, rows)

    def _add_counters(self, phrase: phrasing.Phrase, rows: list[int]) -> None:
        counters = self.counters
        places = (phrase.counter, counters.counts), (phrase.total, counters.totals), (phrase.epoch, counters.epochs)
        for place, column in places:
            if place:
                column[rows] = [self._whole(row, self.lines[row][place]) for row in rows]
        if phrase.is_bar and phrase.epoch:
            # A bar that is set back to 0 still shows the values of the step before.
            counters.counts[rows] = np.where(counters.counts[rows] == 0, np.nan, counters.counts[rows])
        for row in rows:
            self.headings[row] = phrase.heading

    def _add_fields(self, phrase: phrasing.Phrase, line: str, rows: list[int]) -> None:
        uses = Counter[str]()
        for name, spelling, number, unit in phrase.fields:
            by_spelling = {line[spelling]: rows}
            if "0" in line[spelling]:
                by_spelling = defaultdict(list)
                for row in rows:
                    by_spelling[self.lines[row][spelling]].append(row)
            for spelt, its_rows in by_spelling.items():
                own = name.format(spelt).lower()
                uses[own] += 1
                own = f"{own} ({uses[own]})" if uses[own] > 1 else own
                self._add(own, its_rows, [self.lines[row][number] for row in its_rows], unit)
        if phrase.unnamed:
            self.unnamed[rows] = len(phrase.unnamed)
            self.unnamed_nonfinite[rows] = sum(bool(_NONFINITE.search(line[place])) for place in phrase.unnamed)

    def _by_pattern(self, pattern: re.Pattern[str]) -> None:
        found = {name: Texts() for name in pattern.groupindex}
        count = self._count
        for row, line in enumerate(self.lines):
            for groups in _groups(line, pattern):
                for name, text in groups.items():
                    if text:
                        found[name].rows.append(row)
                        found[name].texts.append(text)
                        count += name != "step"
            limits.VALUES.check(count, self.file)
        steps = found.pop("step", Texts())
        for row, text in zip(steps.rows, numbers.tidy_all(steps.texts), strict=True):
            # A line has one step: the first that matches.
            if np.isnan(self.counters.counts[row]):
                self.counters.counts[row] = self._whole(row, text)
                line = self.lines[row]
                epoch = phrasing.epoch(line) if "epoch" in line.lower() else None
                if epoch:
                    self.counters.epochs[row] = int(line[epoch])
        for name, column in found.items():
            texts = [text.rstrip(",;") for text in numbers.tidy_all(column.texts)]
            junk = numbers.not_numbers(texts)
            if junk:
                row, text = column.rows[junk[0]], column.texts[junk[0]]
                raise UnsupportedError(f"line {row + 1}: --pattern gives {name} {text!r}, not a number", file=self.file)
            if texts:
                self._add(name, column.rows, texts)

    def _whole(self, row: int, text: str) -> int:
        digits = text if text.isdecimal() else _GROUPED.sub("", text)
        if digits.isdecimal():
            count = float(digits)
        elif _ROUNDED.fullmatch(text.lower()):
            count = float(text.lower().replace("k", "e3").replace("m", "e6"))
        else:
            count = np.inf
        if count >= LARGEST_STEP or not count.is_integer():
            raise UnsupportedError(f"line {row + 1}: {text!r} is not a step", file=self.file)
        return int(count)


def _groups(line: str, pattern: re.Pattern[str]) -> list[dict[str, str]]:
    """The named groups of each match. A pattern for digits also matches NaN, or it would miss the lines that matter."""
    found = [match.groupdict("") for match in pattern.finditer(line)]
    if found:
        return found
    lower = line.lower()
    word = _NONFINITE.search(line) if "nan" in lower or "inf" in lower else None
    if not word:
        return []
    for match in pattern.finditer(_NONFINITE.sub(_STAND_IN, line)):
        found.append({name: text.replace(_STAND_IN, word[0]) for name, text in match.groupdict("").items()})
    return found
