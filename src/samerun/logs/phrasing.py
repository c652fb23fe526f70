"""Where a console line has its counters and its named numbers.

Nothing here tells one digit from another, and a job prints the same few lines again and again. So each line is reduced
to its phrasing, with every digit a 0, and each phrasing is searched once.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.core.series import IN_BRACKETS, SECONDS_IN
from samerun.logs import numbers
from samerun.logs.shapes import HELD_OUT

SECONDS_EACH = "s/it"
"""The unit of a progress bar's rate, once that falls below one a second."""

_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# Digits that measure nothing: a time of day or a duration, a date, a place in the source, a version or an address.
_NO_MEASURE = re.compile(
    r"(?<![\w.:])(?:\d{1,4}[-/]\d\d(?:[-/]\d{1,4})?[ T_-])?\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,9})?(?![\d/])"
    r"|(?<![\w.])\d{4}[-/]\d\d[-/]\d\d(?!\d)"
    r"|\.(?:py|cc|cpp|cu|c|h)[: ]\d+"
    r"|(?<![\w.])(?!\d{1,3}(?:\.\d{3})+(?![.\d]))\d++(?:\.\d++){2,}+(?::\d+)?"
)
# A slash between two pairs, and a no-break space outside a number, are spaces.
_LIKE_SPACE = re.compile(r"(=[\d.]{1,32})/(?=[^\W\d]\w{0,40}=)|(?<!\d)\u00a0|\u00a0(?!\d)")

_ROUNDED_COUNT = r"\d(?:\.\d{1,14})?e\+\d\d|\d{1,3}(?:\.\d{1,3})?(?:K|(?-i:M))\b"
_COUNT = rf"(?P<count>{_ROUNDED_COUNT}|\d{{1,3}}(?:[,.]\d{{3}}){{1,5}}(?!\d)|\d{{1,15}})(?![.,]?\d|e[-+]\d)"
_OF_TOTAL = r"\s?/\s{0,16}(?P<total>\d{1,15})(?![.,/]?\d)"
_BEFORE_COUNT = r"""["']?\s{0,16}[:=#]?\s{0,16}[\[("']?\s{0,16}"""
_STEP_WORDS = r"(?:(?:train|trainer)/)?(?:global[ _]?step|train_step|step|iteration|iter|num_updates)"
_EPOCH = re.compile(rf"(?<![\w/-])epoch{_BEFORE_COUNT}(\d{{1,15}})(?![.,]?\d)(?:\s?/\s{{0,16}}\d+)?", re.IGNORECASE)
_FRACTION = re.compile(rf"(?:^\W{{0,64}}?|[|\[]\s{{0,16}}){_COUNT}{_OF_TOTAL}")
_OUTER_COUNT = re.compile(r"(?<![\w.:,/-])(\d{1,4})(?:/\d+)?\]?\s{0,4}$")
_TWO_COUNTS = re.compile(r"^\W{0,64}?\[(?P<epoch>\d{1,4}),\s{1,16}(?P<count>\d{1,15})\]")
_BAR = re.compile(r"\d+%\|[^|]{0,400}\||\| *\|(?= \d+/\?)")
_BAR_RATE = re.compile(r"(\d+\.\d+) ?(?:(s/[a-z]+)|[a-z]+/s)\b")

_LOSS = re.compile(r"""loss["']?(?: is)?[\s:=]{1,16}["']?(?:[-+.\d]|nan|inf|tensor)""", re.IGNORECASE)
_PHASE = re.compile(rf"(?<![\w/-])(?:{HELD_OUT})(?![\w/=-]|\.\w)", re.IGNORECASE)
_QUALIFIER = rf"(?:train|training|{HELD_OUT}|lm|avg|average|mean|total|best|aux|grad|step|learning|data|tokens)"
_NAME = r"[^\W\d][\w./@-]{0,80}+(?: ?\([\w/%]{1,16}\))?"
_DIGITS = r"\d++(?:(?:[.,]\d++|[\u00a0\u202f]\d{3})++|\.?+)|\.\d++"
_NUMBER = rf"[-+\u2212]?(?:{_DIGITS})(?:e[-+]?\d++)?+|[-+]?{numbers.NONFINITE_WORD}"
_SPELT = r"(?:sec(?:ond)?|minute|min(?! \w))s?\b(?!\s?[:=/]| [-+.]?\d)"
_UNIT = rf" ?{_SPELT}|[a-z\u00b5]{{1,3}}\b| [mun\u00b5]?s\b(?!\s?[:=])"
_VALUE = rf"""["']?(?:tensor\(\[?|np\.\w+\(|array\()?(?P<number>{_NUMBER})(?P<unit>{_UNIT})?(?![\w]|[:-]\d)"""
_BRACKETED = rf"(?:%?\s{{0,2}}\(\s{{0,16}}(?P<bracketed>{_NUMBER})(?P<its_unit>[a-z]{{1,3}})?%?\))?"
_NAMED = rf"(?<![\w./@-])(?P<name>(?:{_QUALIFIER} ){{0,2}}{_NAME})"
_MARK = r"""["']?\s{0,16}[:=]\s{0,16}"""
_SPACE = r"(?P<is> is)?[ \t]{1,16}(?!\d+:)"
_PROSE = r"(?:a|an|and|as|at|by|epoch|for|from|in|inf|nan|of|on|or|the|to|with)\s"
_MARKED_PAIR = re.compile(rf"{_NAMED}{_MARK}{_VALUE}{_BRACKETED}", re.IGNORECASE)
_ANY_PAIR = re.compile(rf"(?!{_PROSE}){_NAMED}(?:{_MARK}|{_SPACE}){_VALUE}{_BRACKETED}", re.IGNORECASE)
# Between bars, as Megatron-LM prints them, a name runs from the bar to the colon; so it does from a comma to "is".
_FIELD_START = re.compile(r"[|,]\s{0,16}((?:[^\W\d][\w/()-]{0,40} ){1,8})$")
_TIME_UNIT = "|".join(SECONDS_IN)
_UNIT_AFTER = re.compile(
    rf"(?<![\w.:/-])(?P<number>{_NUMBER})(?:"
    rf" ?(?P<unit>{_TIME_UNIT})(?P<each>/[a-z]+)?\b"
    r"| ?(?P<rate>[a-z]{0,16}/(?:s|sec))\b"
    r"|%? (?P<words>[a-z]\w{0,16}(?: [a-z]\w{0,16})?)(?= *(?:\||$)))",
    re.IGNORECASE,
)
_LOOSE_NUMBER = re.compile(rf"(?<![\w./@:-])(?!(?:nan|inf) [a-z])(?:{_NUMBER})", re.IGNORECASE)
_CALENDAR = "mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|am|pm"
_WORD = re.compile(rf"\b(?!(?:{_CALENDAR})\b)[^\W\d_]{{2,}}\b|(?<=\[)[^\W\d_](?=\])")


class Field(NamedTuple):
    name: str
    """With {} where the line's own spelling goes."""
    spelling: slice
    """Names such as top1 and top5 share a phrasing."""
    number: slice
    unit: str


@dataclass
class Phrase:
    """The places of things in the lines of one phrasing."""

    counter: slice | None = None
    total: slice | None = None
    epoch: slice | None = None
    is_bar: bool = False
    heading: str = ""
    """The words before the first field."""
    fields: list[Field] = field(default_factory=list)
    unnamed: list[slice] = field(default_factory=list)


def phrasing(line: str) -> str:
    return line.encode().translate(_ZEROS).decode()


def counter_named(word: str) -> re.Pattern[str]:
    before = r"(?<![\w/-])(?<!per )(?<!max )"
    return re.compile(rf"{before}{word}{_BEFORE_COUNT}{_COUNT}(?! ?m?s\b)(?:{_OF_TOTAL})?", re.IGNORECASE)


_COUNTERS = (counter_named(_STEP_WORDS), counter_named("(?:batch|it|update)"))


def epoch(line: str) -> slice | None:
    found = _EPOCH.search(line)
    return slice(*found.span(1)) if found else None


def parse(line: str, counter: re.Pattern[str] | None = None) -> Phrase:
    """`counter` is the one that the user named. Each part that is found is blanked, so that it is not found again."""
    phrase = Phrase()
    rest = _NO_MEASURE.sub(lambda found: ";".center(len(found[0])), _LIKE_SPACE.sub(r"\1 ", line))
    rest = _take_counters(phrase, rest, counter)
    bar, rate = _BAR.search(rest), None
    if bar:
        rest = _blank(rest, *bar.span())
        rate = _BAR_RATE.search(rest, bar.end())
    if rate:
        rest = _blank(rest, *rate.span())

    # Elsewhere, a word beside a number is prose.
    reports_progress = bool(phrase.counter or phrase.epoch or _LOSS.search(rest))
    starts = []
    for start, end, fields in _pairs(rest, _ANY_PAIR if reports_progress else _MARKED_PAIR):
        phrase.fields += fields
        if not line[fields[0].spelling].lower().endswith("epoch"):
            starts.append(start)
        rest = _blank(rest, start, end)
    if reports_progress:
        counters_end = max(span.stop for span in (phrase.counter, phrase.epoch, slice(0)) if span)
        for found in _UNIT_AFTER.finditer(rest):
            if found.start() >= counters_end:
                phrase.fields.append(_named_by_unit(found))
                starts.append(found.start())
                rest = _blank(rest, *found.span())

    first = min(starts, default=len(rest))
    if bar and not starts:
        return Phrase(epoch=phrase.epoch)
    if rate:
        phrase.fields.append(Field("it/s", slice(0), slice(*rate.span(1)), SECONDS_EACH if rate[2] else ""))
    phrase.is_bar = bool(bar)
    heading_end = min(first, bar.start()) if bar else first
    phrase.heading = " ".join(_WORD.findall(line[:heading_end].lower()))
    phrase.unnamed = _unnamed(rest, first, has_step=phrase.counter is not None)
    return phrase


def _blank(line: str, start: int, end: int) -> str:
    return line[:start] + ";".center(end - start) + line[end:]


def _take_counters(phrase: Phrase, line: str, wanted: re.Pattern[str] | None) -> str:
    named_epoch = _EPOCH.search(line)
    if named_epoch:
        phrase.epoch = slice(*named_epoch.span(1))
    found = None
    for pattern in [wanted] if wanted else _COUNTERS:
        found = found or pattern.search(line)
    if not (found or wanted):
        beside_epoch = _blank(line, *named_epoch.span()) if named_epoch else line
        fractions = list(_FRACTION.finditer(beside_epoch))
        found = fractions[-1] if fractions else _TWO_COUNTS.search(beside_epoch)
        if found and not named_epoch:
            # In `Train: 3 [10/40]` and `[3, 200]`, the epoch has no name.
            outer = _OUTER_COUNT.search(line, max(found.start() - 32, 0), found.start()) if fractions else found
            if outer:
                phrase.epoch = slice(*outer.span(1))
                line = _blank(line, *outer.span())
    if found:
        phrase.counter = slice(*found.span("count"))
        if found.groupdict().get("total"):
            phrase.total = slice(*found.span("total"))
        # The | before a fraction closes a progress bar.
        line = _blank(line, found.start() + found[0].startswith("|"), found.end())
    return line


def _pairs(line: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, int, list[Field]]]:
    """Where each `name: value` starts and ends, and its fields: a number in brackets after it is one more."""
    end, phase = 0, ""
    for found in pattern.finditer(line):
        start, gap = found.start(), line[end : found.start()]
        end = found.end()
        named_phase = _PHASE.search(gap)
        if named_phase:
            phase = named_phase[0].lower() + " "
        delimiter = gap.rfind("," if found.groupdict().get("is") else "|")
        words = _FIELD_START.match(gap, delimiter) if delimiter >= 0 else None
        if words:
            start -= len(words[1])
        spelling = slice(start, found.end("name"))
        name = phase + "{}" if line[spelling].lower() == "loss" else "{}"
        fields = [Field(name, spelling, slice(*found.span("number")), (found["unit"] or "").strip()[:3])]
        if found["bracketed"]:
            number = slice(*found.span("bracketed"))
            fields.append(Field(name + IN_BRACKETS, spelling, number, found["its_unit"] or ""))
        yield start, end, fields


def _named_by_unit(found: re.Match[str]) -> Field:
    """`44 ms` is a time, `3ms/step` a time/step, and `900 tok/s` is named tok/s."""
    number = slice(*found.span("number"))
    if found["unit"]:
        return Field("time" + (found["each"] or ""), slice(0), number, found["unit"].lower())
    spelling = slice(*found.span("rate" if found["rate"] else "words"))
    return Field("items{}" if found.string[spelling.start] == "/" else "{}", spelling, number, "")


def _unnamed(rest: str, first_field: int, *, has_step: bool) -> list[slice]:
    """Where the numbers with no name lie. Whole ones before the first field are ids or ranks, and are left out."""
    loose = list(_LOOSE_NUMBER.finditer(rest))
    has_decimals = any("." in found[0].rstrip(".") for found in loose)
    spans = []
    for found in loose:
        is_nan_at_a_step = has_step and found[0].lower().endswith("nan")
        if found.start() > first_field or (has_decimals and not found[0].isdecimal()) or is_nan_at_a_step:
            spans.append(slice(*found.span()))
    return spans
