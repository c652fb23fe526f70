"""The contract that every kind of storage keeps."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.source import Range


class Store(ABC):
    """The files of one checkpoint or log, named by relative POSIX paths. Picklable, and safe to share between threads.

    A store opened on a single file holds just that file, under its base name.
    """

    single: bool = False
    """Whether `location` is a file rather than a folder."""
    readers: int = 1
    """How many threads should read at once."""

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
                raise UnsupportedError(f"names a path outside the checkpoint: {name}", file=self.location)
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
