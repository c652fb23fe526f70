"""Bytes to text, however an editor or a spreadsheet saved them."""

import codecs
import re
from collections.abc import Iterator
from operator import itemgetter

from samerun.core.errors import UnsupportedError
from samerun.logs import limits
from samerun.storage import Store

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FOREIGN = {b"PK\x03\x04": "a zip file or a workbook", b"\x1f\x8b": "compressed", b"\xd0\xcf\x11\xe0": "a workbook"}
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x19]")


def read_whole(store: Store, name: str) -> bytes:
    limits.BYTES.check(store.size(name), store.describe(name))
    return store.read(name)


def decode(data: bytes, file: str) -> str:
    """The text, with every line ending as a line feed."""
    for magic, kind in _FOREIGN.items():
        if data.startswith(magic):
            raise UnsupportedError(f"the file is {kind}", file=file, fix="Unpack it, or save it as CSV.")
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None) or _unmarked_utf16(data)
    if encoding:
        text = data.decode(encoding, "replace")
    else:
        head = data.rstrip(b"\0")[:4096]
        if len(_BINARY.findall(head)) > len(head) // 20:
            raise UnsupportedError("not a log of any format that samerun reads", file=file)
        text = _utf8_or_windows(data)
    for old, new in (("\ufeff", ""), ("\r\r\n", "\n"), ("\r\n", "\n"), ("\r", "\n")):
        text = text.replace(old, new)
    limits.LINES.check(text.count("\n"), file)
    return text.rstrip("\0\x1a")


def lines_of(text: str) -> Iterator[str]:
    """Each with its line feed. Unlike `split`, this makes no second copy of the text."""
    return map(itemgetter(0), re.finditer(r".*\n|.+", text))


def _unmarked_utf16(data: bytes) -> str | None:
    head = data[:200]
    zeros = head[0::2].count(0), head[1::2].count(0)
    if min(zeros) == 0 and max(zeros) > len(head) // 3:
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return None


def _utf8_or_windows(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        text = data.decode(errors="replace")
        # Some valid characters beyond ASCII mean UTF-8 with a torn one.
        return data.decode("cp1252", "replace") if text.replace("\ufffd", "").isascii() else text
