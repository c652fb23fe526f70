"""What lies where in a file. A seal keeps this, so that damage is named even when the file's own header is lost."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from samerun.core.boxes import Box, Shape, c_strides

Role = Literal["data", "index", "other"]
"""A file holds tensors or values; or says where they lie; or is no part of a format that we know."""
Span = tuple[int, int]
"""The bytes from the first position up to, but not including, the second."""


class Label(NamedTuple):
    """The bytes `[offset, offset + length)` hold a box of a tensor, or with no `shape`, a plain value."""

    offset: int
    length: int
    key: str
    start: Shape | None = None
    shape: Shape | None = None
    dense: bool = False
    """Whether the bytes are just the box's elements, in C order."""

    @property
    def span(self) -> Span:
        return self.offset, self.offset + self.length

    def box_at(self, span: Span) -> Box | None:
        """The smallest box that surely holds every element stored in `span`, which overlaps this label."""
        if self.start is None or self.shape is None:
            return None
        volume = math.prod(self.shape)
        if not self.dense or not volume:
            return Box(self.start, self.shape)
        first = max(span[0] - self.offset, 0) * volume // self.length
        last = (min(span[1] - self.offset, self.length) - 1) * volume // self.length
        start, shape = list(self.start), list(self.shape)
        for axis, stride in enumerate(c_strides(self.shape)):
            low, high = first // stride % shape[axis], last // stride % shape[axis]
            start[axis], shape[axis] = start[axis] + low, high - low + 1
            if low != high:
                break
        return Box(tuple(start), tuple(shape))


class Spans:
    """A set of byte positions, held as sorted spans that neither overlap nor touch."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(spans):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif start < end:
                self._starts.append(start)
                self._ends.append(end)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._starts, self._ends, strict=True)

    @property
    def nbytes(self) -> int:
        return sum(self._ends) - sum(self._starts)

    def holds(self, span: Span) -> bool:
        index = bisect_right(self._ends, span[0])
        return index < len(self._ends) and self._starts[index] <= span[0] and span[1] <= self._ends[index]

    def touches(self, span: Span) -> bool:
        index = bisect_right(self._ends, span[0])
        return index < len(self._ends) and self._starts[index] < span[1]

    def hull_within(self, span: Span) -> Span | None:
        """From the first position that is in `span` to the last."""
        first, last = bisect_right(self._ends, span[0]), bisect_left(self._starts, span[1]) - 1
        return (max(self._starts[first], span[0]), min(self._ends[last], span[1])) if first <= last else None

    def gaps(self, size: int) -> Iterator[Span]:
        """The rest of a file of this size."""
        between = zip([0, *self._ends], [*self._starts, size], strict=True)
        return ((start, min(end, size)) for start, end in between if start < min(end, size))


def labels_at(spans: Sequence[Span], labels: Iterable[Label]) -> list[list[Label]]:
    """For each span, the labels that overlap it, in one sweep over both."""
    found: list[list[Label]] = [[] for _ in spans]
    waiting = sorted(labels, key=lambda label: label.offset, reverse=True)
    begun: list[Label] = []
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[index]
        while waiting and waiting[-1].offset < end:
            begun.append(waiting.pop())
        begun = [label for label in begun if label.span[1] > start]
        found[index] = [label for label in begun if label.offset < end and label.length]
    return found


def byte_range(span: Span) -> str:
    return f"bytes {span[0]:,} to {span[1] - 1:,}"
