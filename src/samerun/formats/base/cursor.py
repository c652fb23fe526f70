"""Reading a header field by field."""

import struct
from typing import Any

from samerun.formats.base import limits
from samerun.formats.base.files import File

_FIRST_WINDOW = 4 << 10
_LARGEST_WINDOW = 1 << 20


class Cursor:
    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0
        self._base, self._data = 0, b""
        self._taken = self._fields = 0

    def take(self, size: int) -> bytes:
        self._taken += size
        self._fields += 1
        at = self.position - self._base
        if at + size > len(self._data):
            self.file.slice(self.position, size)
            self.count(0)
            window = min(2 * len(self._data), _LARGEST_WINDOW) if at <= len(self._data) else 0
            length = min(max(size, window, _FIRST_WINDOW), self.file.size - self.position)
            self._base, self._data, at = self.position, self.file.read(self.position, length), 0
        self.position += size
        return self._data[at : at + size]

    def count(self, fields: int) -> None:
        """Say that the bytes just taken hold this many more fields."""
        self._fields += fields
        if self._taken > limits.HEADER_BYTES or self._fields > limits.HEADER_FIELDS:
            raise self.file.unsupported("the header is past the limit of 100 MB or 4 million fields")

    def number(self, format: str) -> Any:
        return struct.unpack(format, self.take(struct.calcsize(format)))[0]

    def skip(self, size: int) -> File:
        """The bytes that were passed over."""
        skipped = self.file.slice(self.position, size)
        self.position += size
        return skipped
