"""Bytes to text, for logs, configs and the text files of checkpoints."""

import re
from itertools import islice
from typing import NamedTuple

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Offered every code page, the library takes a table with one accented letter for almost any of them.
_CODE_PAGES = ("cp1252", "cp1251")
# Bytes that are not plain ASCII, with the short gaps between them. Text in UTF-16 or UTF-32 is one such stretch.
_NOT_PLAIN = re.compile(rb"[^\x01-\x7f](?:[\x01-\x7f]{0,24}+[^\x01-\x7f]){0,256}+")
_BYTES_BEFORE, _BYTES_AFTER = 12, 4
_SAMPLE_BYTES = 256


class DecodedText(NamedTuple):
    text: str
    code_page: str | None
    """The library's guess, unless that is a form of Unicode."""


def decode(data: bytes, errors: str = "surrogateescape") -> DecodedText:
    """The text, less any byte order mark. By default no byte is lost: one that fits no character is a surrogate."""
    import chardet

    guesses = chardet.detect_all(
        _sample(data),
        ignore_threshold=True,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_UNICODE + _CODE_PAGES,
        compat_names=False,
    )
    # A short word such as `año` scores the same in both code pages, and cp1252 is the commoner.
    best = max(guesses, key=lambda guess: (guess["confidence"], guess["encoding"] == "cp1252"))
    encoding = best["encoding"] or "utf-8"
    return DecodedText(data.decode(encoding, errors), encoding if encoding in _CODE_PAGES else None)


def _sample(data: bytes) -> bytes:
    """The first places at which encodings differ. Shown a whole log, the library judges it by its digits."""
    stretches = islice(_NOT_PLAIN.finditer(data), _SAMPLE_BYTES)
    return b"".join(data[max(found.start() - _BYTES_BEFORE, 0) : found.end() + _BYTES_AFTER] for found in stretches)
