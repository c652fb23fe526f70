"""Turning the ranges that a work unit will read into few requests, and keeping what small reads fetched."""

import threading
from collections.abc import Iterable
from itertools import chain, pairwise

from samerun.core.source import Range

REQUEST_BYTES = 8 << 20
_WIDEST_GAP = 1 << 20
_FREE_WASTE = 128 << 10
_FIRST_READ_AHEAD = 32 << 10
_MOST_READ_AHEAD = 4 << 20
_CACHE_BYTES = 32 << 20
_CACHE_ENTRIES = 2048


def plan(ranges: Iterable[Range]) -> list[Range]:
    """Sorted requests that cover the ranges. The narrowest gaps are bridged, for at most a tenth more bytes."""
    runs: list[Range] = []
    for span in sorted(ranges):
        if runs and runs[-1].file == span.file and span.offset <= _end(runs[-1]):
            runs[-1] = _joined(runs[-1], span)
        elif span.length:
            runs.append(span)
    spare = max(_FREE_WASTE, sum(run.length for run in runs) // 10)
    gaps = [(b.offset - _end(a), i) for i, (a, b) in enumerate(pairwise(runs), 1) if a.file == b.file]
    bridged = set()
    for gap, i in sorted(gaps):
        spare -= gap
        if gap > _WIDEST_GAP or spare < 0:
            break
        bridged.add(i)
    merged: list[Range] = []
    for i, run in enumerate(runs):
        merged.append(_joined(merged.pop(), run) if i in bridged else run)
    return list(chain.from_iterable(map(split, merged)))


def split(span: Range) -> list[Range]:
    """Equal parts of about REQUEST_BYTES at most."""
    parts = max(1, -(-span.length // (REQUEST_BYTES + REQUEST_BYTES // 8)))
    step = -(-span.length // parts)
    return [Range(span.file, start, min(step, _end(span) - start)) for start in range(span.offset, _end(span), step)]


class ReadAhead:
    """Recent small fetches. Each that continues another is twice as long, so a stream needs few and a header little."""

    def __init__(self) -> None:
        self._extents: dict[Range, bytes] = {}
        self._by_file: dict[str, list[Range]] = {}
        self._held = 0
        self._lock = threading.Lock()

    def held_from(self, name: str, offset: int) -> memoryview:
        """The bytes held from `offset` on; empty if there are none."""
        with self._lock:
            for extent in reversed(self._by_file.get(name, ())):
                if extent.offset <= offset < _end(extent):
                    return memoryview(self._extents[extent])[offset - extent.offset :]
        return memoryview(b"")

    def widen(self, span: Range, size: int) -> Range:
        """What to fetch for a read that is not held, in a file of `size` bytes."""
        with self._lock:
            before = [extent.length for extent in self._by_file.get(span.file, ()) if _end(extent) == span.offset]
        length = max(span.length, min(2 * max(before, default=0), _MOST_READ_AHEAD), _FIRST_READ_AHEAD)
        end = min(span.offset + length, size)
        # Archives keep their index at the end, and are read backwards from there.
        start = span.offset if before else max(0, min(span.offset, size - _FIRST_READ_AHEAD))
        return Range(span.file, start, end - start)

    def keep(self, span: Range, data: bytes) -> None:
        with self._lock:
            if span in self._extents:
                return
            self._extents[span] = data
            self._by_file.setdefault(span.file, []).append(span)
            self._held += span.length
            while self._held > _CACHE_BYTES or len(self._extents) > _CACHE_ENTRIES:
                oldest = next(iter(self._extents))
                self._held -= len(self._extents.pop(oldest))
                self._by_file[oldest.file].remove(oldest)


def _end(span: Range) -> int:
    return span.offset + span.length


def _joined(first: Range, second: Range) -> Range:
    return first._replace(length=max(_end(first), _end(second)) - first.offset)
