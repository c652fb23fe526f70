"""TFRecord framing: a length, its checksum, the record, and its checksum."""

import functools
from collections.abc import Iterator

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from samerun.core.errors import DamageError, UnsupportedError
from samerun.storage import Store

Rows = NDArray[np.uint8]
Offsets = NDArray[np.int64]

_HEADER, _FOOTER = 12, 4
_READ_BYTES = 8 << 20
# Larger records are images, audio and graphs; they are stepped over unread.
_LARGEST_READ = 4 << 20
# Checksums of records larger than this are checked only if they hold scalars.
ALWAYS_CHECKED = 1024


def starts_with_record(head: bytes) -> bool:
    return len(head) >= _HEADER and head[:_HEADER] == _header(int.from_bytes(head[:8], "little"))


def batches(store: Store, name: str, notes: list[str]) -> Iterator[tuple[Offsets, Rows]]:
    """Records of one length, as rows that end in their checksum, and where each lies in the file."""
    size, start = store.size(name), 0
    while start < size:
        data = store.read(name, start, min(_READ_BYTES, size - start))
        by_length, used = _cut(data)
        array = np.frombuffer(data, np.uint8)
        for length, places in by_length.items():
            offsets = np.array(places)
            yield offsets + start, sliding_window_view(array, length + _FOOTER)[offsets + _HEADER]
        if not used:
            length = int.from_bytes(data[:8], "little")
            if len(data) >= _HEADER and not starts_with_record(data) and any(data):
                if not start:
                    raise UnsupportedError("not a TensorBoard event file", file=store.describe(name))
                raise damaged(store.describe(name), start)
            used = _HEADER + length + _FOOTER
            if start + used > size or (not any(data) and len(data) == size - start):
                notes.append(f"the last record of {name} is cut short, and was left out")
                return
            if length < _LARGEST_READ:
                raise damaged(store.describe(name), start)
        start += used


def _cut(data: bytes) -> tuple[dict[int, list[int]], int]:
    """Where the whole records start, by length, and where the first that is not whole or not valid does."""
    by_header: dict[bytes, tuple[int, list[int]]] = {}
    at, end = 0, len(data)
    while True:
        header = data[at : at + _HEADER]
        known = by_header.get(header)
        if known is None:
            if not starts_with_record(header):
                break
            known = by_header[header] = int.from_bytes(header[:8], "little") + _HEADER + _FOOTER, []
        stride, places = known
        if at + stride > end:
            break
        places.append(at)
        at += stride
    return {stride - _HEADER - _FOOTER: places for stride, places in by_header.values() if places}, at


def check(offsets: Offsets, rows: Rows, file: str) -> None:
    wrong = masked_checksums(rows[:, :-_FOOTER]) != np.ascontiguousarray(rows[:, -_FOOTER:]).view("<u4")[:, 0]
    if wrong.any():
        raise damaged(file, int(offsets[wrong][0]))


def masked_checksums(rows: Rows) -> NDArray[np.uint32]:
    """Each row's CRC-32C, rotated and offset as TFRecord stores it."""
    data, width = rows.tobytes(), rows.shape[1]
    crc = np.array([google_crc32c.value(data[row * width : (row + 1) * width]) for row in range(len(rows))], np.uint32)
    return (((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)).astype("<u4")


def damaged(file: str, offset: int) -> DamageError:
    return DamageError(f"the record at byte {offset:,} is damaged", file=file, offset=offset)


@functools.lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + masked_checksums(np.frombuffer(packed, np.uint8)[None]).tobytes()
