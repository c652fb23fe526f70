"""What a job printed: `name: value` and `name=value`, or the user's patterns, and the shell's `real` line."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from samerun.core.errors import UnsupportedError
from samerun.core.series import LARGEST_STEP, Floats, Run
from samerun.logs import limits, numbers, phrasing
from samerun.logs.points import across_epochs, build_run
from samerun.logs.reading import Reading
from samerun.logs.text import lines_of

SUFFIXES = (".log", ".out", ".txt", ".err", ".stdout")

_LONGEST_LINE = 1 << 14
_SHORTEST_LINE = 32  # searching a shorter one costs no less
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_REAL = re.compile(r"^[ \t]*real[ \t]+(?:(\d{1,9})h)?(?:(\d{1,9})m)?[ \t]?(\d{1,9}(?:[.,]\d+)?)s?[ \t]*$", re.I | re.M)
_ELAPSED = re.compile(r"system (?:(\d{1,9}):)?(\d{1,9}):(\d{1,9}(?:[.,]\d+)?)elapsed")
_NONFINITE = re.compile(r"(?<![^\W_])(?:nan|inf(?:inity)?)\b", re.IGNORECASE)
_STAND_IN = "7.07070707"
_GROUPED = re.compile(r"[,._](?=\d{3}\b)")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0}
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}

_Pair = tuple[str, str, str]
"""A name, its number and the number's unit."""
_Line = tuple[str | None, str | None, list[_Pair]]
"""What one line says: its step, its epoch and its values."""


@dataclass
class _Found:
    rows: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)


def real_time(text: str) -> float | None:
    """The seconds in the last report of the shell's `time`, or of GNU time."""
    found = _REAL.findall(text) or _ELAPSED.findall(text)
    if not found:
        return None
    hours, minutes, seconds = found[-1]
    return round(int(hours or 0) * 3600 + int(minutes or 0) * 60 + float(seconds.replace(",", ".")), 6) or None


def read(text: str, file: str, reading: Reading) -> Run:
    lines = [_COLOUR.sub("", line[:_LONGEST_LINE].rstrip("\n")) for line in lines_of(text)]
    patterns = [re.compile(pattern) for pattern in reading.pattern]
    said: Iterator[_Line]
    if any("step" in pattern.groupindex for pattern in patterns):
        stepped, said = True, (_by_patterns(line, patterns, number, file) for number, line in enumerate(lines, 1))
    else:
        stepped, said = _by_phrasing(lines, patterns, reading.step, file)
    found: dict[str, _Found] = {}
    steps: list[int] = []
    epochs: list[float] = []
    count = 0
    for number, (step, epoch, pairs) in enumerate(said, 1):
        if step:
            steps.append(_step(step, number, file))
            epochs.append(float(epoch) if epoch else np.nan)
        # What comes before the first step is set-up, such as a dump of the arguments.
        if pairs and (steps or not stepped):
            row = len(steps) - 1
            for name, value, unit in pairs:
                entry = found.get(name) or found.setdefault(name, _Found())
                entry.rows.append(row)
                entry.lines.append(number)
                entry.texts.append(value)
                entry.units.append(unit)
            limits.VALUES.check(count := count + len(pairs), file)
            limits.SERIES.check(len(found), file)
    if patterns and not found:
        raise UnsupportedError("no line matches --pattern", file=file)
    notes = [] if stepped else ["no line names a step, so each series' values are counted"]
    counted = across_epochs(np.array(steps, np.int64), np.array(epochs), notes)
    marks = numbers.decimal_marks(*(entry.texts for entry in found.values()))
    logged = {}
    for name, entry in found.items():
        values = numbers.parse(entry.texts, entry.lines, reading.decimal, marks, file)
        if (scale := _unit_scale(name, entry.units, notes)) is not None:
            logged[name] = counted[entry.rows] if stepped else np.arange(1, len(values) + 1), values * scale
    seconds = real_time("\n".join(line for line in lines if "elapsed" in line or "real" in line.lower()))
    return build_run(file, "console", logged, notes, seconds=seconds, timer="real" if seconds else None)


def _by_phrasing(
    lines: list[str], patterns: list[re.Pattern[str]], name: str | None, file: str
) -> tuple[bool, Iterator[_Line]]:
    """Whether the log counts steps, and what each line says."""
    counts, size = Counter[str](), 0
    for line in map(phrasing.phrasing, lines):
        if line not in counts:
            limits.WORDING.check(size := size + max(len(line), _SHORTEST_LINE), file)
        counts[line] += 1
    counter, places = phrasing.counter(counts, name), {}
    for line in counts:
        step, rest = phrasing.step(line, counter)
        places[line] = step, step and phrasing.epoch(line), [] if patterns else list(phrasing.pairs(rest))

    def said() -> Iterator[_Line]:
        for number, line in enumerate(lines, 1):
            step, epoch, pairs = places[phrasing.phrasing(line)]
            found = [((phase + line[key]).lower(), numbers.tidy(line[at]), unit) for phase, key, at, unit in pairs]
            yield (
                step and line[step],
                epoch and line[epoch],
                _matches(line, patterns, number, file) if patterns else found,
            )

    return counter is not None, said()


def _by_patterns(line: str, patterns: list[re.Pattern[str]], number: int, file: str) -> _Line:
    pairs = _matches(line, patterns, number, file)
    step = next((text for name, text, _ in pairs if name == "step"), None)
    epoch = phrasing.epoch(line) if step else None
    return step, epoch and line[epoch], [pair for pair in pairs if pair[0] != "step"]


def _matches(line: str, patterns: list[re.Pattern[str]], number: int, file: str) -> list[_Pair]:
    pairs = []
    for pattern in patterns:
        for groups in _groups(line, pattern):
            for name, text in groups.items():
                if not text:
                    continue
                value = text.strip() if name == "step" else numbers.tidy(text).rstrip(",;")
                if name != "step" and not numbers.is_number(value):
                    raise UnsupportedError(f"line {number}: --pattern gives {name} {text!r}, not a number", file=file)
                pairs.append((name, value, ""))
    return pairs


def _groups(line: str, pattern: re.Pattern[str]) -> list[dict[str, str]]:
    """People write patterns for digits, and those would pass over the very lines on which the loss is NaN."""
    if found := [match.groupdict("") for match in pattern.finditer(line)]:
        return found
    lower = line.lower()
    if not (("nan" in lower or "inf" in lower) and (word := _NONFINITE.search(line))):
        return []
    matches = pattern.finditer(_NONFINITE.sub(_STAND_IN, line))
    return [{name: text.replace(_STAND_IN, word[0]) for name, text in m.groupdict("").items()} for m in matches]


def _step(text: str, number: int, file: str) -> int:
    digits = text if text.isdecimal() else _GROUPED.sub("", text)
    if not (digits.isdecimal() and len(digits) < 20 and int(digits) < LARGEST_STEP):
        raise UnsupportedError(f"line {number}: {text!r} is not a step", file=file)
    return int(digits)


def _unit_scale(name: str, units: list[str], notes: list[str]) -> Floats | float | None:
    kinds = set(units)
    if kinds <= {"", *_MULTIPLES}:
        return np.array([_MULTIPLES.get(unit, 1.0) for unit in units])
    if len(kinds) == 1:
        return 1.0
    if kinds <= _SECONDS.keys():
        notes.append(f"{name!r} is printed in several units, and was read as seconds")
        return np.array([_SECONDS[unit] for unit in units])
    notes.append(f"{name!r} was left out: it is printed in several units")
    return None
