"""Where a console line has its step and its `name: value` pairs.

Nothing here tells one digit from another, and a job prints the same few lines again and again. So each line is reduced
to its phrasing, with every digit a 0, and each phrasing is searched once.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samerun.logs import numbers

_ZEROS = bytes.maketrans(b"123456789", b"000000000")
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
_SPELT = r"(?:sec(?:ond)?|minute|min(?! \w))s?\b(?!\s?[:=/]| [-+.]?\d)"
_UNIT = rf" ?{_SPELT}|[a-z\u00b5]{{1,3}}\b| [mun]?s\b(?!\s?[:=/])"
_VALUE = rf"""["']?(?:tensor\(\[?|np\.\w+\(|array\()?(?P<number>{_NUMBER})(?P<unit>{_UNIT})?"""
_PAIR = re.compile(
    rf"""(?<![\w./@-])(?P<name>(?:{_QUALIFIER} ){{0,2}}{_NAME})(?:["']?\s{{0,16}}[:=]\s{{0,16}}|(?<=loss) {{1,16}})"""
    rf"{_VALUE}(?![\w]|[:-]\d)",
    re.IGNORECASE,
)
# Between bars, as Megatron-LM prints them, a name runs from the bar to the colon.
_FIELD_START = re.compile(r"\|\s{0,16}((?:[^\W\d][\w/()-]{0,40} ){1,8})$")
_LINE_PHASE = re.compile(r"(?<![\w/-])(val|valid|validation|eval|evaluation|test)(?![\w/=-]|\.\w)", re.IGNORECASE)


class Pair(NamedTuple):
    phase: str
    """What to put before the name."""
    name: slice
    number: slice
    unit: str


def phrasing(line: str) -> str:
    return line.encode().translate(_ZEROS).decode()


def counter(counts: Mapping[str, int], name: str | None) -> re.Pattern[str] | None:
    """The pattern that gives a log's steps: the first kind that is about as common as its losses."""
    word = re.escape(phrasing(name)) if name else _STEP_WORDS
    named = re.compile(rf"(?<![\w/-])(?<!per )(?<!max ){word}{_BEFORE_COUNT}{_COUNT}(?!m?s\b)", re.IGNORECASE)
    losses = {line: count for line, count in counts.items() if _LOSS.search(line)}
    if name and any(map(named.search, counts)):
        return named
    # A step that is named now and then, as in "saving at step 500", would lump the values between together.
    needed = max(sum(losses.values()) / 3, 1)
    whole_epochs = not any(map(_PART_EPOCH.search, losses))
    for pattern in (named, *_COUNTERS, *[_EPOCH] * whole_epochs):
        among = counts if pattern is named else losses
        if sum(count for line, count in among.items() if pattern.search(line)) >= needed:
            return pattern
    return None


def epoch(line: str) -> slice | None:
    return slice(*found.span(1)) if (found := _EPOCH.search(line)) else None


def step(line: str, counter: re.Pattern[str] | None) -> tuple[slice | None, str]:
    """Where the step is, and the line with it blanked out."""
    if not (counter and (found := counter.search(line))):
        return None, line
    return slice(*found.span(1)), line[: found.start()] + ";".center(len(found[0])) + line[found.end() :]


def pairs(line: str) -> Iterator[Pair]:
    end, phase = 0, None
    for match in _PAIR.finditer(line):
        start, gap = match.start(), line[end : match.start()]
        phase, end = phase or _LINE_PHASE.search(gap), match.end()
        if "|" in gap and (field := _FIELD_START.match(gap, gap.rindex("|"))):
            start -= len(field[1])
        name = slice(start, match.end("name"))
        # "Validation | loss: 2" must not overwrite the training loss at that step.
        before = f"{phase[1]} " if phase and line[name].lower() == "loss" else ""
        yield Pair(before, name, slice(*match.span("number")), (match["unit"] or "").strip()[:3])
