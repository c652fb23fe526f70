"""Reading `verify`'s options."""

import operator
import os
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from samerun.core.errors import UsageError
from samerun.core.source import Range
from samerun.storage import Store, name_of

RangeOption = str | tuple[str, int, int]

_DIGEST = re.compile(r"((xxh3:)?[0-9a-f]{32}|(blake3:|sha256:)?[0-9a-f]{64})")
_RANGE = re.compile(r"(?:(.*):)?([0-9]{1,19}):([0-9]{1,19})", re.DOTALL)


def parse_digest(text: str) -> str:
    digest = text.strip().lower()
    if not _DIGEST.fullmatch(digest):
        raise UsageError(f"{text!r} is not a root digest", fix="Give the one that `samerun seal` printed.")
    return digest


def parse_ranges(options: RangeOption | Iterable[RangeOption], store: Store) -> list[Range]:
    several: Any = options or ()
    if isinstance(several, str) or (isinstance(several, tuple) and several and isinstance(several[-1], int)):
        several = [several]
    return [_parse_range(option, store) for option in several]


def _parse_range(option: Any, store: Store) -> Range:
    match = _RANGE.fullmatch(option) if isinstance(option, str) else None
    try:
        if match:
            file, offset, length = match[1] or "", int(match[2]), int(match[3])
        else:
            file, offset, length = os.fspath(option[0]), *map(operator.index, option[1:])
    except (TypeError, ValueError, IndexError):
        raise UsageError(f"{option!r} is not a range", fix="Give FILE:OFFSET:LENGTH, in bytes.") from None
    if offset < 0 or length <= 0:
        raise UsageError(f"the range {option!r} holds no bytes")
    return Range(_name_in(store, file), offset, length)


def _name_in(store: Store, file: str) -> str:
    """A file goes by its name within the checkpoint, or by its own path."""
    if store.single:
        return name_of(store.location) if not file or name_of(file) == name_of(store.location) else file
    name = posixpath.normpath(file)
    if name in store.files():
        return name
    inside = os.path.relpath(file or ".", store.location)
    return name if inside.startswith("../") else inside
