"""Compressed bytes as a store that can be read at any offset, in bounded memory.

A stream can only be read forwards, and a diff reads it from several threads in the other side's order. So each is
expanded once per process into a temporary file, which has no name and is gone when the process ends.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from samerun.core.errors import DamageError, ReadError, UnsupportedError
from samerun.core.numbers import Array
from samerun.core.source import Range, Source
from samerun.kernels.ranges import read_fully, read_ranges
from samerun.storage.codecs import expand
from samerun.storage.store import Store

_KEPT_IN_MEMORY = 128 << 10
_SPOOL_BYTES = 1 << 30
_FREE_EXPANSION = 1 << 30
_HIGHEST_RATIO = 200


class Derived(Store):
    """One file, named "", made from a range of another store."""

    single = True

    def __init__(self, source: Source, span: Range, size: int) -> None:
        self.location = source.describe(span.file)
        self.token = f"{source.token}/{span.file}@{span.offset}+{span.length}"
        self._sizes = {"": size}

    def files(self) -> Mapping[str, int]:
        return self._sizes


class Held(Derived):
    def __init__(self, source: Source, span: Range, data: bytes) -> None:
        super().__init__(source, span, len(data))
        self._data = data

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        if length is None or offset < 0 or not 0 <= length <= len(self._data) - offset:
            return super().read(name, offset, length)
        return self._data[offset : offset + length]

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        buffer[:] = memoryview(self._data)[offset : offset + len(buffer)]


def expanded(source: Source, span: Range, codec: str, most: int | None, *, room: int = 0) -> Store:
    """The expanded bytes of a range, as a store.

    `most` is the largest size that the format allows, or None for a whole file of unknown size.
    `room` is the size of all the streams that are read side by side with this one: those of one tensor.
    """
    if most is not None and span.length <= _KEPT_IN_MEMORY:
        data = b""
        for chunk in bounded(source, span, codec, most):
            data += chunk
            if len(data) > _KEPT_IN_MEMORY:
                break
        else:
            return Held(source, span, data)
    slot = _slots.of(source, (span, codec, most), most, room)
    slot.fill_once(bounded(source, span, codec, most))
    return _Spooled(source, span, slot)


def spooled(source: Source, span: Range, chunks: Iterator[bytes]) -> Store:
    """A range of a slow source, under its own name and offsets. `chunks` are its bytes, and are read once at most."""
    slot = _slots.of(source, span, span.length, 0)
    slot.fill_once(chunks)
    return _Spooled(source, span, slot, span.file, span.offset)


def bounded(source: Source, span: Range, codec: str, most: int | None) -> Iterator[bytes]:
    size, file = 0, source.describe(span.file)
    for chunk in expand(source, span, codec):
        size += len(chunk)
        if most is not None and size > most:
            reason = f"the {codec} stream holds more than the {most:,} bytes that it should"
            raise DamageError(reason, file=file, offset=span.offset, length=span.length)
        if most is None and size > _FREE_EXPANSION + _HIGHEST_RATIO * span.length:
            reason = f"expands past the limit of 1 GiB plus {_HIGHEST_RATIO} times its size"
            raise UnsupportedError(reason, file=file, fix="If you trust the file, decompress it first.")
        yield chunk


def forget(token: str) -> None:
    """Free the whole files that were expanded from the store with this token."""
    for key in [key for key in list(_slots.whole) if key[0].startswith(token)]:
        _slots.whole.pop(key, None)


class _Spool:
    def __init__(self) -> None:
        import tempfile

        try:
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from None
        weakref.finalize(self, file.close)
        self.descriptor = file.fileno()
        self.reserved = 0

    def fill(self, start: int, chunks: Iterator[bytes]) -> int:
        offset = start
        try:
            for chunk in chunks:
                if chunk[0] or chunk != bytes(len(chunk)):  # Zeros stay a hole, and take no disk.
                    rest = memoryview(chunk)
                    while rest:
                        rest = rest[os.pwrite(self.descriptor, rest, offset + len(chunk) - len(rest)) :]
                offset += len(chunk)
            if offset > start and not os.pread(self.descriptor, 1, offset - 1):  # A file cannot end in a hole.
                os.pwrite(self.descriptor, b"\0", offset - 1)
        except OSError as error:
            raise _no_room(error) from None
        return offset - start


class _SpoolSlot:
    def __init__(self, spool: _Spool, offset: int) -> None:
        self.spool, self.offset = spool, offset
        self.size: int | None = None
        self._lock = threading.Lock()

    def fill_once(self, chunks: Iterator[bytes]) -> None:
        with self._lock:
            if self.size is None:
                self.size = self.spool.fill(self.offset, chunks)


class _Slots:
    """Items share two spools: when the newer is full, the older is dropped. A whole file has a spool of its own."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.whole: dict[tuple[str, Any], _SpoolSlot] = {}
        self._newer: dict[tuple[str, Any], _SpoolSlot] = {}
        self._older: dict[tuple[str, Any], _SpoolSlot] = {}
        self._spool: _Spool | None = None
        self._lock = threading.Lock()

    def of(self, source: Source, stream: object, most: int | None, room: int) -> _SpoolSlot:
        key = (source.token, stream)
        with self._lock:
            for slots in (self.whole, self._newer, self._older):
                if key in slots:
                    return slots[key]
            if most is None:
                if len(self.whole) >= 32:
                    self.whole.pop(next(iter(self.whole)), None)
                slot = self.whole[key] = _SpoolSlot(_Spool(), 0)
                return slot
            if self._spool is None or self._spool.reserved > max(_SPOOL_BYTES, 2 * room):
                self._spool, self._newer, self._older = _Spool(), {}, self._newer
            slot = self._newer[key] = _SpoolSlot(self._spool, self._spool.reserved)
            self._spool.reserved += most
            return slot


class _Spooled(Derived):
    def __init__(self, source: Source, span: Range, slot: _SpoolSlot, name: str = "", first: int = 0) -> None:
        """The slot's bytes are those of the file `name` from `first` on."""
        super().__init__(source, span, 0)
        self._sizes = {name: first + (slot.size or 0)}
        self._slot = slot
        self._shift = slot.offset - first

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        self._read(read_fully, offset + self._shift, buffer)

    def read_ranges(self, name: str, table: Array, buffer: memoryview) -> None:
        self.require_ranges(name, table)
        shifted = table.copy()
        shifted[:, 0] += self._shift
        self._read(read_ranges, shifted, buffer)

    def _read(self, read: Callable[[int, Any, memoryview], bool], where: Any, buffer: memoryview) -> None:
        try:
            if not read(self._slot.spool.descriptor, where, buffer):
                raise OSError("it was cut short")
        except OSError as error:
            raise _no_room(error) from None


def _no_room(error: OSError) -> ReadError:
    reason = f"cannot use a temporary file for decompressed or fetched data: {error.strerror or error}"
    return ReadError(reason, fix="Set TMPDIR to a folder with room.")


_slots = _Slots()
# A forked child would reserve the same bytes of the spool as its parent.
os.register_at_fork(after_in_child=_slots.reset)
