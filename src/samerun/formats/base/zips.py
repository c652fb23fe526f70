"""The directory of a zip, and where each entry's bytes lie.

Python's zipfile would do, but for the cost: a DCP checkpoint can hold a million zips.
"""

import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from samerun.core.checkpoint import Guard
from samerun.core.errors import DamageError
from samerun.core.source import Range
from samerun.formats.base.blobs import Blob, Wrapping
from samerun.formats.base.fetching import preloaded
from samerun.formats.base.files import File

MAGIC = b"PK\x03\x04"
_END = struct.Struct("<4sIHHII2x")
END_BYTES = _END.size
_END64 = struct.Struct("<4sQ4xQQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHHH2xII")
_LOCAL = struct.Struct("<4s4xH16xHH")
_CODECS = {8: "deflate"}
_HIGHEST_DEFLATE_RATIO = 1040
_MOST_ENTRIES = 500_000
_ENCRYPTED_OR_PATCHED = 0x2061
_FOLDER = 0x10
_TOO_LARGE = 0xFFFFFFFF
_ZIP64_FIELD = 1


class ZipEntry(NamedTuple):
    name: str
    method: int
    crc: int
    stored: int
    size: int
    header: int
    crc_position: int
    """Within the directory."""


class Zip:
    def __init__(self, file: File) -> None:
        self.file = file
        with file.parsing("the zip directory"):
            self.directory, entries = _read_directory(file)
        self.entries = {entry.name: entry for entry in entries}
        if len(self.entries) != len(entries):
            raise file.damaged("the zip has two entries of one name", self.directory, file.size - self.directory)
        self.has_crcs = any(entry.crc for entry in entries)
        """After `set_crc32_options(False)`, torch writes every CRC as 0."""
        self._starts: dict[str, int] = {}

    def locate_all(self) -> None:
        """Read every entry's own header now, side by side where storage is remote."""
        if len(self._starts) == len(self.entries):
            return
        name, start = self.file.name, self.file.offset
        headers = (Range(name, start + e.header, _LOCAL.size + len(e.name) + 64) for e in self.entries.values())
        [file] = preloaded([self.file], lambda _: headers)
        for entry in self.entries.values():
            self._locate(entry, file)

    def blob(self, name: str) -> Blob:
        entry = self.entries[name]
        file = self.file.slice(self._locate(entry, self.file), entry.stored)
        return Blob(file, Wrapping(_CODECS[entry.method], entry.size) if entry.method else None)

    def read(self, name: str) -> bytes:
        data = self.blob(name).open().read()
        if self.has_crcs and zlib.crc32(data) != self.entries[name].crc:
            raise crc_mismatch(name, self.blob(name).file)
        return data

    def guards(self) -> Iterator[Guard]:
        """One for each entry, from its header up to the next."""
        entries = sorted(self.entries.values(), key=lambda entry: entry.header) if self.has_crcs else []
        for entry, end in zip(entries, [*(entry.header for entry in entries[1:]), self.directory], strict=False):
            skip = self._locate(entry, self.file) - entry.header
            if entry.header + skip + entry.stored > end:
                raise self.file.damaged(f"the zip entry {entry.name} overlaps the next", entry.header, skip)
            facts = ("entry", _CODECS.get(entry.method, ""), entry.crc, skip, entry.stored, entry.size, entry.name)
            yield Guard(":".join(map(str, facts)), self.file.name, self.file.offset + entry.header, end - entry.header)

    def _locate(self, entry: ZipEntry, file: File) -> int:
        if entry.name in self._starts:
            return self._starts[entry.name]
        name = entry.name.encode("utf-8", "surrogateescape")
        if entry.header + _LOCAL.size + len(name) > self.directory:
            raise file.damaged(f"the zip entry {entry.name} lies outside the zip", self.directory, 1)
        header = file.read(entry.header, _LOCAL.size + len(name))
        magic, method, name_length, extra_length = _LOCAL.unpack_from(header)
        start: int = entry.header + len(header) + extra_length
        agrees = (magic, method, name_length, header[_LOCAL.size :]) == (MAGIC, entry.method, len(name), name)
        if not agrees or start + entry.stored > self.directory or (not method and entry.stored != entry.size):
            reason = f"the header of the zip entry {entry.name} disagrees with the zip's directory"
            raise file.damaged(reason, entry.header, len(header))
        if method and method not in _CODECS:
            raise file.foreign(f"a zip compressed with method {method}")
        if entry.size > _HIGHEST_DEFLATE_RATIO * (entry.stored + 1):
            raise file.damaged(f"the zip entry {entry.name} claims an impossible size", entry.header, len(header))
        self._starts[entry.name] = start
        return start


def is_ended(data: bytes | memoryview) -> bool:
    """Whether these bytes end with a zip's last record, and no comment."""
    return len(data) >= END_BYTES and data[-END_BYTES:][:4] == b"PK\x05\x06"


def crc_mismatch(name: str, data: File) -> DamageError:
    return data.damaged(f"the zip entry {name} does not match its CRC-32", 0, data.size)


def _read_directory(file: File) -> tuple[int, list[ZipEntry]]:
    for length in (1024, 66_000):  # The second allows for the longest comment.
        base = max(file.size - length, 0)
        tail = file.read(base)
        end = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
        if end >= 0:
            break
    else:
        if file.offset + file.size < file.store.size(file.name):
            raise file.damaged(f"the {file.size:,} bytes at {file.offset:,} are not a whole zip")
        raise file.damaged("the file is cut short: its zip directory is missing", kind="truncated")
    _, disks, here, count, size, offset = _END.unpack_from(tail, end)
    if end >= _LOCATOR.size + _END64.size and tail.startswith(b"PK\x06\x07", end - _LOCATOR.size):
        locator = _LOCATOR.unpack_from(tail, end - _LOCATOR.size)
        end -= _LOCATOR.size + _END64.size
        magic, length, disks, here, count, size, offset = _END64.unpack_from(tail, end)
        if (magic, length, locator[1:]) != (b"PK\x06\x06", _END64.size - 12, (0, offset + size, 1)):
            raise ValueError("its zip64 records disagree")
    if disks or here != count:
        raise ValueError("it claims to span several disks")
    if offset + size != base + end:
        # Also what a cut file looks like when a tensor holds a zip, and a .distcp file, which is many zips in a row.
        raise file.damaged("the zip's directory is not where its last record says", base + end, len(tail) - end)
    data = tail[offset - base : end] if offset >= base else file.read(offset, size)
    entries = list(itertools.islice(_entries(data), _MOST_ENTRIES + 1))
    if len(entries) > _MOST_ENTRIES:
        raise file.unsupported(f"a zip is past the limit of {_MOST_ENTRIES:,} entries")
    if count not in (len(entries), 0xFFFF):
        raise ValueError(f"it has {len(entries):,} entries and claims {count:,}")
    return offset, entries


def _entries(data: bytes) -> Iterator[ZipEntry]:
    position = 0
    while position < len(data):
        magic, flags, method, crc, stored, size, *rest = _CENTRAL.unpack_from(data, position)
        names, extras, comments, disk, attributes, header = rest
        if magic != b"PK\x01\x02" or flags & _ENCRYPTED_OR_PATCHED or disk:
            raise ValueError("an entry has no signature, is encrypted or lies on another disk")
        if attributes & _FOLDER and size:  # torch.load would return uninitialised memory for it.
            raise ValueError("an entry with data is marked as a folder")
        extra = position + _CENTRAL.size + names
        name = data[extra - names : extra].decode("utf-8", "surrogateescape")
        if _TOO_LARGE in (size, stored, header):
            size, stored, header = _widened(data[extra : extra + extras], [size, stored, header])
        yield ZipEntry(name, method, crc, stored, size, header, position + 16)
        position = extra + extras + comments
    if position != len(data):
        raise ValueError("its last entry reaches past its end")


def _widened(extra: bytes, fields: list[int]) -> list[int]:
    position = 0
    while True:
        kind, length = struct.unpack_from("<HH", extra, position)
        if kind == _ZIP64_FIELD:
            break
        position += 4 + length
    wide = list(struct.unpack_from(f"<{length // 8}Q", extra, position + 4))
    return [wide.pop(0) if field == _TOO_LARGE else field for field in fields]
