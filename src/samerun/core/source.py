"""The little that `core` needs to know of storage."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol


class Range(NamedTuple):
    """The bytes `[offset, offset + length)` of a file."""

    file: str
    offset: int
    length: int


class Source(Protocol):
    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, a flat view of bytes, or raise: DamageError past the file's end, else ReadError."""

    def describe(self, name: str) -> str: ...

    def preload(self, ranges: Iterable[Range]) -> "Source": ...
