"""Numbers as people write them: 1,234.5 and 1.234,5 and 1 234,5. What could be either is refused."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from samerun.core.errors import UnsupportedError
from samerun.core.series import Floats

NONFINITE = r"[-+]?(?:nan|inf(?:inity)?)"

_SPELLINGS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u221e": "inf", **dict.fromkeys("\u00a0\u202f\u2009", " ")})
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
_BROKEN = {"#num!", "#div/0!", "nan(ind)", "-nan(ind)"}


def tidy(text: str) -> str:
    """The number's own characters, in lower case, less any wrapping."""
    text = text.strip().lower()
    if text[-1:].isdigit() and text[:1].isdigit() and text.isascii():
        return text
    text = text.translate(_SPELLINGS)
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0].strip()
    return "nan" if text in _BROKEN else text


def is_number(text: str) -> bool:
    """Takes tidied text, as do the functions below."""
    return bool(_FORMS["."].fullmatch(text) or _FORMS[","].fullmatch(text))


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some number proves: 0,5 proves the comma, and 1,500 nothing."""
    proved = set()
    for text in texts:
        if ("," in text or "." not in proved) and (point := _fits(text, ".")) != _fits(text, ","):
            proved.add("." if point else ",")
    return proved


def parse(texts: Sequence[str], lines: Sequence[int], decimal: str | None, elsewhere: set[str], file: str) -> Floats:
    """One series' numbers. `elsewhere` holds the marks that the rest of the file proves."""
    marks = {decimal} if decimal else decimal_marks(texts) or elsewhere
    if len(marks) != 1:
        doubtful = next((i for i, text in enumerate(texts) if "," in text or ("." in text and marks)), None)
        if doubtful is not None:
            raise UnsupportedError(
                f"line {lines[doubtful]}: {texts[doubtful]!r} is ambiguous: "
                + ("the file has both decimal points and decimal commas" if marks else "the comma may mark thousands"),
                file=file,
                fix="Give the decimal mark, with --decimal , or --decimal .",
            )
    mark = next(iter(marks)) if len(marks) == 1 else "."
    if mark == ".":
        try:
            return np.array([float(text) for text in texts])
        except ValueError:
            pass
    for text, line in zip(texts, lines, strict=True):
        if not _fits(text, mark):
            raise UnsupportedError(f"line {line}: {text!r} is not a number with {mark!r} as decimal mark", file=file)
    return np.array([_value(text, mark) for text in texts])


def parse_steps(texts: Sequence[str], lines: Sequence[int], elsewhere: set[str], file: str) -> Floats:
    """Steps are whole, so 1,000 is a thousand; so is 1.000, beside bare whole numbers or decimal commas."""
    marks = decimal_marks(texts)
    dotted = ["." in text for text in texts]
    by_thousands = any(dotted) and ("," in elsewhere or not all(dotted))
    return parse(texts, lines, None if marks else "," if by_thousands else ".", set(), file)


def _fits(text: str, mark: str) -> bool:
    return _FORMS[mark].fullmatch(text) is not None


def _value(text: str, mark: str) -> float:
    number = float(text.translate(_GROUPING[mark]).removesuffix("%"))
    return number / 100 if text.endswith("%") else number
