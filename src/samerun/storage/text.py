"""Bytes to text, for logs, configs and the text files of checkpoints."""

from typing import NamedTuple

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Offered every code page, the library takes a table with one accented letter for almost any of them.
_CODE_PAGES = ("cp1252", "cp1251")


class Decoded(NamedTuple):
    text: str
    code_page: str | None
    """The library's guess, unless that is a form of Unicode."""


def decode(data: bytes, errors: str = "surrogateescape") -> Decoded:
    """The text, less any byte order mark. By default no byte is lost: one that fits no character is a surrogate."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False)
    encoding = found["encoding"] or "utf-8"
    return Decoded(data.decode(encoding, errors), encoding if encoding in _CODE_PAGES else None)
