"""What a job printed: `name: value` and `name=value`, or the user's patterns, and the shell's `real` line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from samerun.core.errors import UnsupportedError
from samerun.core.series import LARGEST_STEP, Floats, Run
from samerun.logs import numbers
from samerun.logs.points import across_epochs, build_run
from samerun.logs.reading import Reading

SUFFIXES = (".log", ".out", ".txt", ".err", ".stdout")

_LONGEST_LINE = 1 << 14
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_COUNT = r"(\d{1,3}(?:[,.]\d{3}){1,5}(?!\d)|\d{1,15})(?![.,]?\d)"
_BEFORE_COUNT = r"""["']?\s{0,16}[:=#]?\s{0,16}[\[("']?\s{0,16}"""
_STEP_WORDS = r"(?:(?:train|trainer)/)?(?:global[ _]?step|train_step|step|iteration|iter|num_updates)"
_COUNTERS = (
    re.compile(rf"(?<![\w/-])(?:batch|it|update){_BEFORE_COUNT}{_COUNT}", re.IGNORECASE),
    re.compile(r"[|\[]\s{0,16}(\d{1,15})\s?/\s{0,16}\d+(?:\]| \[)"),
)
_EPOCH = re.compile(rf"(?<![\w/-])epoch{_BEFORE_COUNT}(\d{{1,15}})(?![.,]?\d)", re.IGNORECASE)
_PART_EPOCH = re.compile(rf"(?<![\w/-])epoch{_BEFORE_COUNT}\d{{1,15}}\.\d", re.IGNORECASE)
_LOSS = re.compile(r"""loss["']?[\s:=]{1,16}["']?(?:[-+.\d]|nan|inf|tensor)""", re.IGNORECASE)
_PHASE = r"(?:train|training|val|valid|validation|eval|evaluation|test|dev)"
_QUALIFIER = rf"(?:{_PHASE}|lm|avg|average|mean|total|best|aux|grad|step|learning|data|tokens)"
_NAME = r"[^\W\d][\w./@-]{0,80}+(?: ?\([\w/%]{1,16}\))?"
_NUMBER = rf"[-+\u2212]?(?:\d++(?:[.,]\d++|[\u00a0\u202f]\d{{3}})*+\.?|\.\d++)(?:e[-+]?\d++)?+|{numbers.NONFINITE}\b"
_UNIT = r"[a-z\u00b5]{1,3}\b| [mun]?s\b(?!\s?[:=/])"
_VALUE = rf"""["']?(?:tensor\(\[?|np\.\w+\(|array\()?(?P<number>{_NUMBER})(?P<unit>{_UNIT})?"""
_PAIR = re.compile(
    rf"""(?<![\w./@-])(?P<name>(?:{_QUALIFIER} ){{0,2}}{_NAME})(?:["']?\s{{0,16}}[:=]\s{{0,16}}|(?<=loss) {{1,16}})"""
    rf"{_VALUE}(?![\w]|[:-]\d)",
    re.IGNORECASE,
)
# Between bars, as Megatron-LM prints them, a name runs from the bar to the colon.
_FIELD_START = re.compile(r"\|\s{0,16}((?:[^\W\d][\w/()-]{0,40} ){1,8})$")
_LINE_PHASE = re.compile(r"(?<![\w/-])(val|valid|validation|eval|evaluation|test)(?![\w/=-]|\.\w)", re.IGNORECASE)
_REAL = re.compile(r"^[ \t]*real[ \t]+(?:(\d{1,9})h)?(?:(\d{1,9})m)?[ \t]?(\d{1,9}(?:[.,]\d+)?)s?[ \t]*$", re.I | re.M)
_ELAPSED = re.compile(r"system (?:(\d{1,9}):)?(\d{1,9}):(\d{1,9}(?:[.,]\d+)?)elapsed")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0}
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}

_Pair = tuple[str, str, str]
"""A name, its number and the number's unit."""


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
    text = _COLOUR.sub("", text)
    lines = [line[:_LONGEST_LINE] for line in text.split("\n")]
    patterns = [re.compile(pattern) for pattern in reading.pattern]
    counter = _counter(lines, patterns, reading.step)
    found: dict[str, _Found] = {}
    steps: list[int] = []
    epochs: list[float] = []
    for number, line in enumerate(lines, 1):
        step, rest = _step_of(line, counter, number, file)
        if step is not None:
            epoch = _EPOCH.search(line)
            steps.append(step)
            epochs.append(float(epoch[1]) if epoch else np.nan)
        # What comes before the first step is set-up, such as a dump of the arguments.
        if steps or not counter:
            for name, value, unit in _matches(line, patterns, number, file) if patterns else _pairs(rest):
                entry = found.get(name) or found.setdefault(name, _Found())
                entry.rows.append(len(steps) - 1)
                entry.lines.append(number)
                entry.texts.append(value)
                entry.units.append(unit)
    if patterns and not found:
        raise UnsupportedError("no line matches --pattern", file=file)
    notes = [] if counter else ["no line names a step, so each series' values are counted"]
    counted = across_epochs(np.array(steps, np.int64), np.array(epochs), notes)
    marks = numbers.decimal_marks(text for entry in found.values() for text in entry.texts)
    logged = {}
    for name, entry in found.items():
        values = numbers.parse(entry.texts, entry.lines, reading.decimal, marks, file)
        if (scale := _unit_scale(name, entry.units, notes)) is not None:
            logged[name] = counted[entry.rows] if counter else np.arange(1, len(values) + 1), values * scale
    seconds = real_time(text)
    return build_run(file, "console", logged, notes, seconds=seconds, timer="real" if seconds else None)


def _counter(lines: list[str], patterns: list[re.Pattern[str]], name: str | None) -> list[re.Pattern[str]]:
    """The patterns that give this log's steps: the first kind that is about as common as its losses."""
    if own := [pattern for pattern in patterns if "step" in pattern.groupindex]:
        return own
    word = re.escape(name) if name else _STEP_WORDS
    named = re.compile(rf"(?<![\w/-])(?<!per )(?<!max ){word}{_BEFORE_COUNT}{_COUNT}(?!m?s\b)", re.IGNORECASE)
    losses = [line for line in lines if _LOSS.search(line)]
    # A step that is named now and then, as in "saving at step 500", would lump the values between together.
    if (name or not losses) and any(map(named.search, lines)):
        return [named]
    if losses and sum(1 for line in lines if named.search(line)) >= len(losses) / 3:
        return [named]
    whole_epochs = not any(map(_PART_EPOCH.search, losses))
    for counter in (*_COUNTERS, *[_EPOCH] * whole_epochs):
        if losses and sum(1 for line in losses if counter.search(line)) >= len(losses) / 3:
            return [counter]
    return []


def _step_of(line: str, counter: list[re.Pattern[str]], number: int, file: str) -> tuple[int | None, str]:
    """The line's step, and the line without it."""
    for pattern in counter:
        if (match := pattern.search(line)) and (text := match["step" if pattern.groupindex else 1]):
            digits = re.sub(r"[,._](?=\d{3}\b)", "", text.strip())
            if not (digits.isdecimal() and len(digits) < 20 and int(digits) < LARGEST_STEP):
                raise UnsupportedError(f"line {number}: {text!r} is not a step", file=file)
            return int(digits), f"{line[: match.start()]} ; {line[match.end() :]}"
    return None, line


def _pairs(line: str) -> Iterator[_Pair]:
    for match in _PAIR.finditer(line):
        name, before = match["name"], line[max(match.start() - 200, 0) : match.start()]
        if "|" in before and (start := _FIELD_START.search(before)):
            name = start[1] + name
        # "Validation | loss: 2" must not overwrite the training loss at that step.
        if name.lower() == "loss" and (phase := _LINE_PHASE.search(_PAIR.sub("", before))):
            name = f"{phase[1]} {name}"
        yield name.lower(), numbers.tidy(match["number"]), (match["unit"] or "").strip()


def _matches(line: str, patterns: list[re.Pattern[str]], number: int, file: str) -> Iterator[_Pair]:
    for pattern in patterns:
        for match in pattern.finditer(line):
            for name, text in match.groupdict().items():
                if name == "step" or not text:
                    continue
                if not numbers.is_number(value := numbers.tidy(text).rstrip(",;")):
                    raise UnsupportedError(f"line {number}: --pattern gives {name} {text!r}, not a number", file=file)
                yield name, value, ""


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
