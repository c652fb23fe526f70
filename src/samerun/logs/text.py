"""A text log's lines, however an editor or a spreadsheet ended them."""

import re
from collections.abc import Iterator
from operator import itemgetter

from samerun.core.errors import UnsupportedError
from samerun.logs import limits
from samerun.storage import Store
from samerun.storage import text as encodings

_FOREIGN = {b"PK\x03\x04": "a zip file or a workbook", b"\x1f\x8b": "compressed", b"\xd0\xcf\x11\xe0": "a workbook"}
_BINARY = re.compile(r"[\x00-\x06\x0e-\x19]")
# What lies between the letters of UTF-16 that PowerShell's `>>` has added to a log in UTF-8.
_LONE_ZERO = re.compile(r"\0(?<!\0\0)(?!\0)")


def read_whole(store: Store, name: str) -> bytes:
    limits.BYTES.check(store.size(name), store.describe(name))
    return store.read(name)


def decode(data: bytes, file: str, notes: list[str] | None = None) -> str:
    """The text, with every line ending as a line feed."""
    for magic, kind in _FOREIGN.items():
        if data.startswith(magic):
            raise UnsupportedError(f"the file is {kind}", file=file, fix="Unpack it, or save it as CSV.")
    text, code_page = encodings.decode(data)
    if code_page and notes is not None and not data.isascii():
        notes.append(f"the file is not UTF-8, and was read as {code_page}; if its names look wrong, save it as UTF-8")
    if "\ufffd" in text[:-1] and notes is not None:
        notes.append("some bytes fit no character of the file's encoding; names and units that hold one may be wrong")
    head = text.rstrip("\0")[:4096]
    if len(_BINARY.findall(head)) > len(head) // 20:
        raise UnsupportedError("not a log of any format that samerun reads", file=file)
    if "\0" in text:
        text = _LONE_ZERO.sub("", text)
    for old, new in (("\ufeff", ""), ("\r\r\n", "\n"), ("\r\n", "\n"), ("\r", "\n")):
        text = text.replace(old, new)
    limits.LINES.check(text.count("\n"), file)
    return text.rstrip("\0\x1a")


def lines_of(text: str) -> Iterator[str]:
    """Each with its line feed. Unlike `split`, this makes no second copy of the text."""
    return map(itemgetter(0), re.finditer(r".*\n|.+", text))
