"""The little that `core` needs to know of storage. `storage.Store` is the one implementation."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol


class Range(NamedTuple):
    """The bytes `[offset, offset + length)` of a file."""

    file: str
    offset: int
    length: int


class Source(Protocol):
    token: str
    """Unique to one opening of one store, and kept by its copies: the key for anything cached about its bytes."""
    readers: int
    """How many threads should read at once."""

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, a flat view of bytes, or raise: DamageError past the file's end, else ReadError."""

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes: ...

    def describe(self, name: str) -> str: ...

    def preload(self, ranges: Iterable[Range]) -> "Source": ...

    def assert_unchanged(self) -> None: ...
