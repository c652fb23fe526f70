"""Where an Event message keeps its time, step and scalars.

Nearly all records of a file share a few layouts. So one record is walked in Python, and every record that has the
same bytes at the places that steered the walk is decoded with it, as columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# Field numbers, from TensorBoard's event.proto, summary.proto and tensor.proto.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 1, 2, 3, 5, 7
_STATUS, _VALUE = 1, 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _SHAPE, _CONTENT, _FLOAT_VAL, _DOUBLE_VAL, _HALF_VAL = 1, 2, 4, 5, 6, 13
_VARINT_VALS = (7, 10, 11, 16, 17)
_SESSION_START = 1
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_DTYPES = {
    1: "<f4",
    2: "<f8",
    19: "<f2",
    14: "bfloat16",
    10: "<u1",
    6: "<i1",
    5: "<i2",
    3: "<i4",
    9: "<i8",
    4: "<u1",
    17: "<u2",
    22: "<u4",
    23: "<u8",
}


class Scalar(NamedTuple):
    tag: slice
    value: slice
    dtype: str
    varint: bool


@dataclass
class EventPlaces:
    mask: bytearray
    """The bits that another record must share to have its fields at these places."""
    time: slice | None = None
    step: slice | None = None
    scalars: list[Scalar] = field(default_factory=list)
    opens: bool = False
    restarts: bool = False


def places_in(record: bytes) -> EventPlaces:
    """Raises ValueError if the record is not a protocol buffer."""
    return _EventWalk(record).event()


class _EventWalk:
    def __init__(self, record: bytes) -> None:
        self.record = record
        self.places = EventPlaces(bytearray(len(record)))

    def event(self) -> EventPlaces:
        places = self.places
        for number, wire, span in self.fields(slice(0, len(self.record))):
            if (number, wire) == (_WALL_TIME, _FIXED64):
                places.time = span
            elif (number, wire) == (_STEP, _VARINT):
                places.step = span
            elif number == _FILE_VERSION:
                places.opens = True
            elif (number, wire) == (_SESSION_LOG, _BYTES):
                places.restarts = self.is_session_start(span)
            elif (number, wire) == (_SUMMARY, _BYTES):
                places.scalars += self.scalars(span)
        return places

    def is_session_start(self, session_log: slice) -> bool:
        for number, _, span in self.fields(session_log):
            if number == _STATUS and self.decide(span) == _SESSION_START:
                return True
        return False

    def scalars(self, summary: slice) -> Iterator[Scalar]:
        for number, wire, span in self.fields(summary):
            scalar = self.value(span) if (number, wire) == (_VALUE, _BYTES) else None
            if scalar:
                yield scalar

    def value(self, span: slice) -> Scalar | None:
        found = {(number, wire): inner for number, wire, inner in self.fields(span)}
        tag = found.get((_TAG, _BYTES))
        if tag is None or tag.start == tag.stop:
            return None
        simple = found.get((_SIMPLE_VALUE, _FIXED32))
        if simple:
            return Scalar(tag, simple, "<f4", False)
        return self.tensor(tag, found[_TENSOR, _BYTES]) if (_TENSOR, _BYTES) in found else None

    def tensor(self, tag: slice, span: slice) -> Scalar | None:
        found = {number: (wire, inner) for number, wire, inner in self.fields(span)}
        dtype = _DTYPES.get(self.decide(found[_DTYPE][1])) if _DTYPE in found else None
        if dtype is None or (_SHAPE in found and not self.has_one_element(found[_SHAPE][1])):
            return None
        width = 2 if dtype == "bfloat16" else int(dtype[-1])
        for number, (_, inner) in found.items():
            if number in (_CONTENT, _FLOAT_VAL, _DOUBLE_VAL) and inner.stop - inner.start == width:
                return Scalar(tag, inner, dtype, False)
            if (number == _HALF_VAL or number in _VARINT_VALS) and self.varint(inner.start, 0x80)[1] == inner.stop:
                return Scalar(tag, inner, dtype, True)
        return None

    def has_one_element(self, shape: slice) -> bool:
        dimensions = [span for number, _, span in self.fields(shape) if number == 2]
        for span in dimensions:
            sizes = [self.decide(inner) for number, _, inner in self.fields(span) if number == 1]
            if sizes != [1]:
                return False
        return True

    def fields(self, span: slice) -> Iterator[tuple[int, int, slice]]:
        at = span.start
        while at < span.stop:
            key, start = self.varint(at, 0xFF)
            wire = key & 7
            if wire == _VARINT:
                at = self.varint(start, 0x80)[1]
            elif wire == _BYTES:
                length, start = self.varint(start, 0xFF)
                at = start + length
            elif wire in (_FIXED64, _FIXED32):
                at = start + (8 if wire == _FIXED64 else 4)
            else:
                raise ValueError("unknown wire type")
            if at > span.stop:
                raise ValueError("a field overruns its message")
            yield key >> 3, wire, slice(start, at)

    def decide(self, span: slice) -> int:
        """A number that steers the walk."""
        return self.varint(span.start, 0xFF)[0]

    def varint(self, start: int, shared_bits: int) -> tuple[int, int]:
        value = 0
        for at in range(start, min(start + 10, len(self.record))):
            self.places.mask[at] |= shared_bits
            value |= (self.record[at] & 0x7F) << 7 * (at - start)
            if self.record[at] < 0x80:
                return value, at + 1
        raise ValueError("a number does not end")
