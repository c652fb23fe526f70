"""The little that `core` needs to know of storage. `storage.Store` is the one implementation."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from samerun.core.numbers import Array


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
    remote: bool
    """True if each read waits for a round trip, so that ranges should be preloaded."""

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, a flat view of bytes, or raise: DamageError past the file's end, else ReadError."""

    def read_ranges(self, name: str, table: Array, buffer: memoryview) -> None:
        """As `read_into` for each row of an int64 table: an offset, a length and a place in `buffer`.

        It is fastest when the rows are sorted by offset.
        """

    def read_strided(self, whole: Range, offset: int, strides: tuple[int, ...], out: Array) -> None:
        """Fill `out` with items that start at `offset` and lie `strides` bytes apart along each axis.

        They are a box of the array in `whole`, whose other boxes are likely to be read next.
        """

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes: ...

    def describe(self, name: str) -> str: ...

    def preload(self, ranges: Iterable[Range]) -> "Source": ...

    def assert_unchanged(self) -> None: ...
