"""Bytes to text, for logs, configs and the text files of checkpoints."""

import json
from typing import NamedTuple

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# A log is mostly digits, which say nothing of a language: offered cp1251 too, chardet takes most Western tables for it.
_CODE_PAGE = "cp1252"
# A table's names come first. One torn character in what is examined rules UTF-8 out, and long logs often have one.
_EXAMINED_BYTES = 4096


class DecodedText(NamedTuple):
    text: str
    code_page: str | None
    """The code page that was assumed, if the bytes are no form of Unicode."""


def decode(data: bytes) -> DecodedText:
    """Text whose format names no encoding, such as a log. A byte that fits no character becomes U+FFFD."""
    import chardet

    found = chardet.detect(
        data,
        max_bytes=_EXAMINED_BYTES,
        include_encodings=(*_UNICODE, _CODE_PAGE),
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding = "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])
    return DecodedText(data.decode(encoding, "replace"), encoding if encoding == _CODE_PAGE else None)


def decode_unicode(data: bytes) -> str:
    """JSON, YAML or TOML, which are Unicode by their specifications.

    No byte is lost: one that is not UTF-8 becomes a surrogate, so two files that differ give different texts.
    """
    return data.decode(json.detect_encoding(data), "surrogateescape")
