"""Protobuf's wire format. The protobuf library reads a message only whole, and an ONNX model is one message."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from samerun.formats.base import limits
from samerun.formats.base.files import File

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_WINDOW_BYTES = 32 << 10
_MOST_FIELDS = 1_000_000


class Span(NamedTuple):
    """Where a field's bytes lie in the file. They have not been read."""

    start: int
    end: int


Fields = dict[int, list[int | Span]]
"""A message: the values of each field number, in order."""


class Wire:
    """Reads the messages of one file. Raises ValueError or TypeError for what is malformed."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.whole = Span(0, file.size)
        self._window_start = 0
        self._window = b""
        self._fields_left = _MOST_FIELDS
        self._bytes_left = limits.HEADER_BYTES

    def message(self, span: int | Span) -> Fields:
        fields: Fields = {}
        for number, value in self._fields(as_span(span)):
            fields.setdefault(number, []).append(value)
        return fields

    def messages(self, fields: Fields, number: int) -> Iterator[Fields]:
        return map(self.message, fields.get(number, ()))

    def data(self, span: int | Span) -> bytes:
        start, end = as_span(span)
        self._bytes_left -= end - start
        if self._bytes_left < 0:
            raise self.file.unsupported("its names and attributes are past the limit of 100 MB")
        return self._bytes(start, end - start)

    def texts(self, fields: Fields, number: int) -> list[str]:
        return [self.data(span).decode("utf-8", "surrogateescape") for span in fields.get(number, ())]

    def text(self, fields: Fields, number: int) -> str:
        """The value of a string field, or "" if it is not set."""
        texts = self.texts(fields, number)
        return texts[-1] if texts else ""

    def integers(self, fields: Fields, number: int) -> list[int]:
        """The values of a repeated int64 field, packed or not."""
        integers = []
        for value in fields.get(number, ()):
            if isinstance(value, int):
                integers.append(value)
                continue
            position = value.start
            while position < value.end:
                self._count_fields(1)
                integer, position = self._varint(position)
                integers.append(integer)
        return [integer - (1 << 64) if integer >> 63 else integer for integer in integers]

    def integer(self, fields: Fields, number: int) -> int:
        """The value of an int64 field, or 0 if it is not set."""
        integers = self.integers(fields, number)
        return integers[-1] if integers else 0

    def floats(self, span: int | Span) -> list[float]:
        data = self.data(span)
        self._count_fields(len(data) // 4)
        return [number for (number,) in struct.iter_unpack("<f", data)]

    def _fields(self, span: Span) -> Iterator[tuple[int, int | Span]]:
        position = span.start
        while position < span.end:
            self._count_fields(1)
            tag, position = self._varint(position)
            number, kind = divmod(tag, 8)
            value: int | Span
            if kind == _VARINT:
                value, position = self._varint(position)
            elif kind == _DELIMITED:
                length, position = self._varint(position)
                value = Span(position, position + length)
                position = value.end
            elif kind in _FIXED_BYTES:
                value = Span(position, position + _FIXED_BYTES[kind])
                position = value.end
            else:
                raise ValueError(f"a field has the unknown wire type {kind}")
            if position > span.end and span == self.whole:
                raise self.file.cut_short(position)
            if position > span.end or number == 0:
                raise ValueError("a field does not fit its message")
            yield number, value

    def _varint(self, position: int) -> tuple[int, int]:
        """The number at a position, and the position after it."""
        value = 0
        data = self._bytes(position, min(_LONGEST_VARINT, self.file.size - position))
        for index, byte in enumerate(data):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, position + index + 1
        if len(data) < _LONGEST_VARINT:
            raise self.file.cut_short(self.file.size + 1)
        raise ValueError("a number is too long")

    def _bytes(self, position: int, length: int) -> bytes:
        at = position - self._window_start
        if at < 0 or at + length > len(self._window):
            ahead = min(_WINDOW_BYTES, self.file.size - position)
            self._window = self.file.read(position, max(length, ahead))
            self._window_start = position
            at = 0
        return self._window[at : at + length]

    def _count_fields(self, count: int) -> None:
        self._fields_left -= count
        if self._fields_left < 0:
            raise self.file.unsupported("the model is past the limit of 1 million fields")


def as_span(value: int | Span) -> Span:
    if isinstance(value, int):
        raise TypeError("a field holds a number in place of bytes")
    return value
