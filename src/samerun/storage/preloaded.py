"""A store with some of its ranges in memory, or on their way there."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from samerun.core.numbers import Array
from samerun.core.source import Range
from samerun.storage.store import Store


class Preloaded(Store):
    """`held` is sorted, and its ranges do not overlap. A read waits only for the one that it needs."""

    def __init__(self, store: Store, held: Mapping[Range, Future[bytes] | bytes | memoryview]) -> None:
        self.location, self.single, self.readers, self.token = store.location, store.single, store.readers, store.token
        self.remote = store.remote
        self._store = store
        self._sizes = store.files()
        self._spans, self._held = list(held), list(held.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Preloaded, (self._store, {})

    def __del__(self) -> None:
        for data in self._held:
            if isinstance(data, Future):
                data.cancel()

    def files(self) -> Mapping[str, int]:
        return self._sizes

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        if length and length > 0:
            data = self._held_from(name, offset)
            if length <= len(data):
                return bytes(data[:length])
        return super().read(name, offset, length)

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        while buffer and (data := self._held_from(name, offset)):
            offset, buffer = copy_into(data, offset, buffer)
            if not buffer:
                return
        self._store.read_into(name, offset, buffer)

    def read_ranges(self, name: str, table: Array, buffer: memoryview) -> None:
        absent = []
        for row, (offset, length, place) in enumerate(table.tolist()):
            data = self._held_from(name, offset)
            if len(data) >= length:
                buffer[place : place + length] = data[:length]
            elif data:
                self.read_into(name, offset, buffer[place : place + length])
            else:
                absent.append(row)
        if absent:
            self._store.read_ranges(name, table[absent], buffer)

    def for_scattered_reads(self, needed: Range, whole: Range) -> Store:
        offset, end = needed.offset, needed.offset + needed.length
        while offset < end and (data := self._held_from(needed.file, offset)):
            offset += len(data)
        return self if offset >= end else self._store.for_scattered_reads(needed, whole)

    def preload(self, ranges: Iterable[Range]) -> Store:
        return self._store.preload(ranges)

    def assert_unchanged(self) -> None:
        self._store.assert_unchanged()

    def write(self, name: str, data: bytes) -> None:
        self._store.write(name, data)

    def _held_from(self, name: str, offset: int) -> memoryview:
        """The bytes held from `offset` on; empty if there are none."""
        position = bisect_right(self._spans, (name, offset + 1))
        if position:
            file, start, length = self._spans[position - 1]
            if file == name and offset < start + length:
                data = self._held[position - 1]
                return memoryview(data.result() if isinstance(data, Future) else data)[offset - start :]
        return memoryview(b"")


def copy_into(data: memoryview, offset: int, buffer: memoryview) -> tuple[int, memoryview]:
    """Fill the start of `buffer`, and return the file offset and the part that remain."""
    count = min(len(data), len(buffer))
    buffer[:count] = data[:count]
    return offset + count, buffer[count:]
