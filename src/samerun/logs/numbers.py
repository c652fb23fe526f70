"""Numbers as people write them: 1,234.5 and 1.234,5 and 1 234,5. What could be either is refused."""

import re
from collections.abc import Sequence

import numpy as np

from samerun.core.errors import UnsupportedError
from samerun.core.series import SECONDS_IN, Floats, Steps

NONFINITE = r"[-+]?(?:nan|inf(?:inity)?)"
# A symbol after NaN, read in the wrong encoding, begins with an accented letter. That must not hide the NaN.
NONFINITE_WORD = r"(?:nan(?![a-z0-9_])|inf(?:inity)?\b)"

_Lines = Sequence[int] | Steps

_SPELLINGS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u221e": "inf", **dict.fromkeys("\u00a0\u202f\u2009", " ")})
_ONES = bytes.maketrans(b"0123456789\0", b"11111111110")
_PLAIN = "0123456789.,e+-"
_BARE_LINES = re.compile(r"[0-9A-Za-z.,+\n-]*")
_EXPONENT = r"(?:e[-+]?[0-9]+)?"
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9][0-9]{{0,2}}(?:[{group} '\u2019_][0-9]{{3}})+|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        rf"{_EXPONENT}%?|{NONFINITE}"
    )
    for mark, group in (".,", ",.")
}
_GROUPING = {".": str.maketrans("", "", ", '\u2019_"), ",": str.maketrans(",", ".", ". '\u2019_")}
_WRAPPED = re.compile(r"(?:tensor|array|(?:np|numpy)\.\w+)\(\[?([^,\])]+)[^()]*\)|=?\"(.*)\"|'(.*?)'?")
_TIMED = re.compile(rf"(?P<number>.{{0,40}}\d) ?(?P<unit>{'|'.join(SECONDS_IN)})")
_BROKEN = {"#num!", "#div/0!", "nan(ind)", "-nan(ind)"}


def tidy(text: str) -> str:
    """The number's own characters, in lower case, less any wrapping."""
    text = text.strip().lower()
    if not text.strip(_PLAIN):
        return text
    if not text.isascii():
        text = text.translate(_SPELLINGS)
    wrapped = _WRAPPED.fullmatch(text)
    if wrapped:
        text = wrapped[wrapped.lastindex or 0].strip()
    return "nan" if text in _BROKEN else text


def tidy_all(texts: list[str]) -> list[str]:
    """As `tidy` on each, and at once where none is wrapped."""
    joined = "\n".join(texts)
    if joined.count("\n") == len(texts) - 1 and _BARE_LINES.fullmatch(joined):
        lowered = joined.lower()
        return texts if lowered == joined else lowered.split("\n")
    return list(map(tidy, texts))


def without_time_units(texts: list[str]) -> tuple[list[str], list[str]] | None:
    """The numbers and the units of tidied texts such as `44 ms`. None unless all are times, or not finite."""
    bare, units = [], []
    for text in texts:
        timed = _TIMED.fullmatch(text)
        if not (timed or re.match(NONFINITE, text)):
            return None
        bare.append(timed["number"] if timed else text.removesuffix("ms").rstrip("s "))
        units.append(timed["unit"] if timed else "s")
    is_timed = any(number != text for number, text in zip(bare, texts, strict=True))
    return (bare, units) if is_timed and all_numbers(bare) else None


def in_seconds(values: Floats, units: list[str]) -> Floats:
    return values * [SECONDS_IN[unit] for unit in units]


def is_number(text: str) -> bool:
    """True for a number with either decimal mark. It takes tidied text, as do the functions below."""
    return bool(_FORMS["."].fullmatch(text) or _FORMS[","].fullmatch(text))


def all_numbers(texts: Sequence[str]) -> bool:
    return all(map(is_number, _forms_of(texts)))


def not_numbers(texts: Sequence[str]) -> list[int]:
    """The positions of the texts that are not numbers."""
    return [] if all_numbers(texts) else [i for i, text in enumerate(texts) if not is_number(text)]


def decimal_marks(*columns: Sequence[str]) -> set[str]:
    """The marks that some number proves: 0,5 proves the comma, and 1,500 nothing."""
    marks = set()
    for texts in columns:
        for form in _forms_of(texts):
            fits_point = _fits(form, ".")
            if fits_point != _fits(form, ","):
                marks.add("." if fits_point else ",")
    return marks


def _forms_of(texts: Sequence[str]) -> set[str]:
    """The texts with each digit a 1, but for a leading 0. A million numbers have few such forms, which fit alike."""
    joined = "\n".join(["", *texts])
    if joined.count("\n") > len(texts) or "\0" in joined:
        return set(texts)
    for start in "\n+-":
        joined = joined.replace(f"{start}0", f"{start}\0")
    return set(joined.encode(errors="replace").translate(_ONES).decode().split("\n")[1:])


def parse(texts: Sequence[str], lines: _Lines, decimal: str | None, elsewhere: set[str], file: str) -> Floats:
    """One series' numbers. `elsewhere` holds the marks that the rest of the file proves."""
    marks = {decimal} if decimal else decimal_marks(texts) or elsewhere
    if len(marks) != 1:
        doubtful = next((i for i, text in enumerate(texts) if "," in text or ("." in text and marks)), None)
        if doubtful is not None:
            why = "the file has both decimal points and decimal commas" if marks else "the comma may mark thousands"
            raise UnsupportedError(
                f"line {lines[doubtful]}: {texts[doubtful]!r} is ambiguous: {why}",
                file=file,
                fix="Give the decimal mark, with --decimal , or --decimal .",
            )
    mark = next(iter(marks)) if len(marks) == 1 else "."
    if mark == ".":
        try:
            return np.array(list(map(float, texts)))
        except ValueError:
            pass
    if not all(_fits(form, mark) for form in _forms_of(texts)):
        text, line = next(each for each in zip(texts, lines, strict=True) if not _fits(each[0], mark))
        raise UnsupportedError(f"line {line}: {text!r} is not a number with {mark!r} as decimal mark", file=file)
    plain = "\n".join(texts).translate(_GROUPING[mark]).splitlines()
    return np.array([float(text[:-1]) / 100 if text[-1] == "%" else float(text) for text in plain])


def parse_steps(texts: Sequence[str], lines: _Lines, elsewhere: set[str], file: str) -> Floats:
    """The numbers of a step column. 1,000 is a thousand; so is 1.000, beside bare whole numbers or decimal commas."""
    if decimal_marks(texts):
        return parse(texts, lines, None, set(), file)
    dotted = ["." in text for text in texts]
    by_thousands = any(dotted) and ("," in elsewhere or not all(dotted))
    return parse(texts, lines, "," if by_thousands else ".", set(), file)


def _fits(text: str, mark: str) -> bool:
    return _FORMS[mark].fullmatch(text) is not None
