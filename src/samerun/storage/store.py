"""The contract that every kind of storage keeps."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from samerun.core.errors import DamageError, OutsideError, UsageError
from samerun.core.numbers import Array
from samerun.core.source import Range


class Store(ABC):
    """The files of one checkpoint or log, named by relative POSIX paths. Picklable, and safe to share between threads.

    A store opened on a single file holds just that file, under its base name.
    """

    single: bool = False
    """Whether `location` is a file rather than a folder."""
    readers: int = 1
    """How many threads should read at once."""
    remote: bool = False
    """True if each read waits for a round trip, so that ranges should be preloaded."""

    def __init__(self, location: str) -> None:
        """`location` is the path or URL as the user gave it, less any credentials."""
        self.location = location
        self.token = os.urandom(8).hex()

    @abstractmethod
    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, a flat view of bytes, or raise: DamageError past the file's end, else ReadError."""

    @abstractmethod
    def files(self) -> Mapping[str, int]:
        """Every file and its size, hidden ones too, listed once: later calls give the same answer."""

    def size(self, name: str) -> int:
        """Raises DamageError when there is no such file: some index or header named it."""
        size = self.files().get(name)
        if size is None:
            if name.startswith("/") or ".." in name.split("/"):
                raise OutsideError(name, file=self.location)
            raise DamageError("the file is missing", kind="missing", file=self.describe(name))
        return size

    def describe(self, name: str) -> str:
        """The file's path or URL, for messages."""
        return self.location if self.single else posixpath.join(self.location, name)

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        """Exactly `length` bytes, or all from `offset` on. A claimed length is checked before it is allocated."""
        length = self.size(name) - offset if length is None else length
        self.require(name, offset, length)
        buffer = bytearray(length)
        self.read_into(name, offset, memoryview(buffer))
        return bytes(buffer)

    def read_ranges(self, name: str, table: Array, buffer: memoryview) -> None:
        """As `read_into` for each row of an int64 table: an offset, a length and a place in `buffer`."""
        for offset, length, place in table.tolist():
            self.read_into(name, offset, buffer[place : place + length])

    def read_strided(self, whole: Range, offset: int, strides: tuple[int, ...], out: Array) -> None:
        """`Source.read_strided` states the contract."""
        from samerun.storage.strided import read_strided  # Work on headers and bytes needs no NumPy.

        read_strided(self, whole, offset, strides, out)

    def for_scattered_reads(self, needed: Range, whole: Range) -> "Store":
        """A store for many small reads within `needed`, when others elsewhere in `whole` are likely to follow."""
        return self

    def require_ranges(self, name: str, table: Array) -> None:
        """As `require` for each row of a table of ranges."""
        room = self.size(name) - table[:, 1]
        outside = (table[:, 0] < 0) | (table[:, 1] < 0) | (table[:, 0] > room)
        for offset, length, _ in table[outside][:1].tolist():
            self.require(name, offset, length)

    def require(self, name: str, offset: int, length: int) -> None:
        """Raise DamageError unless the range lies within the file."""
        size = self.size(name)
        if offset < 0 or length < 0:
            raise DamageError(f"impossible range of {length} bytes at {offset}", file=self.describe(name))
        if offset + length > size:
            raise DamageError(
                f"the file is cut short: it has {size:,} bytes and needs at least {offset + length:,}",
                kind="truncated",
                file=self.describe(name),
                offset=size,
                length=offset + length - size,
            )

    def preload(self, ranges: Iterable[Range]) -> "Store":
        """A store for one thread to read these ranges from next. Remote storage fetches them in few requests.

        The ranges may be held in memory until the result is dropped, so ask for one work unit at a time.
        Other ranges can still be read. `ranges` may be lazy: a store with no use for it does not iterate.
        """
        return self

    def assert_unchanged(self) -> None:  # noqa: B027
        """Raise ReadError if a file that was read is no longer as it was listed.

        Call it once before giving a verdict, on the original store: that answers for its pickled copies too.
        """

    def last_change(self) -> float | None:
        """When the newest listed file was modified, in seconds since the epoch. None where files appear only whole."""
        return None

    def write(self, name: str, data: bytes) -> None:
        """Write a file of our own, whole or not at all."""
        raise UsageError("this storage cannot be written to", file=self.describe(name))
