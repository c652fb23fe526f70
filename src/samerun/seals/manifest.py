"""The seal file, as docs/seal-format.md describes it. Any part can be read and checked without the rest."""

import json
import re
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from samerun.core.errors import DamageError, OutsideError, UnsupportedError
from samerun.seals.digests import ALGORITHMS, digest_of
from samerun.seals.labels import Label, Role, Span
from samerun.storage import Location, open_store
from samerun.storage.memory import MemoryStore

VERSION = 1
MAGIC = b"samerun-seal "
BLOCK_BYTES = 1 << 20
"""No block is longer."""
ONLY_FILE = ""
"""The name in the seal of a single file, which may be renamed."""

_PAGE_BYTES = 64 << 10
_SMALL_SEAL_BYTES = 256 << 10
_MOST_JSON_BYTES = 128 << 20
_MOST_JSON_COMMAS = 5_000_000  # bounds the objects that parsing makes
_MOST_DIMENSIONS = 64
_MOST_CACHED_PAGES = 64
_RECORDS_PER_READ = 1024
_VERSION = re.compile(rb"samerun-seal ([1-9][0-9]{0,8}) ")
_FIRST_LINE = re.compile(rb"samerun-seal 1 ([a-z0-9]{1,16}):([0-9a-f]{32,64}) ([1-9][0-9]{0,15})\n")

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class _FileEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    size: _Count
    role: Role
    blocks: _Count
    labels: _Count


class _Head(msgspec.Struct, forbid_unknown_fields=True):
    exhaustive: bool
    files: list[_FileEntry]
    pages: list[str]


class FileRecord(NamedTuple):
    """What a seal is to say of one file, in the form in which it is stored."""

    size: int
    role: Role
    table: bytes
    """One `table_row` for each block."""
    labels: bytes
    """From `pack_labels`."""


def table_row(end: int, digest: bytes) -> bytes:
    return end.to_bytes(8, "little") + digest


def pack_labels(labels: Iterable[Label]) -> bytes:
    """The labels as a seal stores them. They only give damage a name, so too many for a reader are left out."""
    ordered = sorted(labels, key=lambda label: label[:3])
    text = _to_json(ordered)
    return zlib.compress(text, 1) if ordered and _is_within_limits(text) else b""


def encode(records: Mapping[str, FileRecord], algorithm: str, *, exhaustive: bool) -> tuple[bytes, str]:
    """The seal's bytes and its root digest. It is `exhaustive` when any file that it does not list is out of place."""
    row_bytes = len(table_row(0, digest_of(algorithm, b"")))
    ordered = sorted(records.items())
    body = memoryview(b"".join(record.table + record.labels for _, record in ordered))
    files = []
    for name, record in ordered:
        files.append(_FileEntry(name, record.size, record.role, len(record.table) // row_bytes, len(record.labels)))
    pages = [digest_of(algorithm, body[at : at + _PAGE_BYTES]).hex() for at in range(0, len(body), _PAGE_BYTES)]
    head = _to_json({"exhaustive": exhaustive, "files": list(map(msgspec.structs.asdict, files)), "pages": pages})
    if not _is_within_limits(head):
        raise UnsupportedError(f"{len(files):,} files are too many for one seal", fix="Seal each subfolder.")
    root = f"{algorithm}:{digest_of(algorithm, head).hex()}"
    return b"".join([MAGIC, f"{VERSION} {root} {len(head)}\n".encode(), head, body]), root


class Seal:
    """An opened seal. Whatever it gives has been checked against its root digest, or DamageError is raised."""

    def __init__(self, location: Location) -> None:
        self._store = open_store(location)
        self.location = self._store.location
        if not self._store.single:
            raise UnsupportedError("is a folder, not a seal", file=self.location)
        ((self._name, size),) = self._store.files().items()
        small = size <= _SMALL_SEAL_BYTES
        if small:  # so that a thousand seals hold no descriptors
            self._store = MemoryStore(self.location, {self._name: self._store.read(self._name)})
        self.algorithm, self.root, head, self._body_offset = self._read_head(size)
        self.exhaustive = head.exhaustive
        self.row = struct.Struct(f"<Q{len(digest_of(self.algorithm, b''))}s")
        self._digests = head.pages
        self._pages: dict[int, bytes] = {}
        self._body_bytes = size - self._body_offset
        self.files = self._list_files(head.files)
        if small:
            self.check_whole()

    def check_whole(self) -> None:
        for page in range(len(self._digests)):
            self._page(page)

    def read(self, offset: int, length: int) -> bytes:
        """Bytes of the body."""
        first, skip = divmod(offset, _PAGE_BYTES)
        pages = range(first, (offset + length - 1) // _PAGE_BYTES + 1)
        return b"".join(map(self._page, pages))[skip : skip + length]

    def damaged(self, reason: str) -> DamageError:
        fix = "If you trust the checkpoint, seal it again with --force."
        return DamageError(f"the seal is damaged: {reason}", file=self.location, fix=fix)

    def parse(self, text: bytes, schema: type[T]) -> T:
        if not _is_within_limits(text):
            raise UnsupportedError("the seal lists too many files or tensors", file=self.location)
        # The standard parser, since names may hold lone surrogates.
        try:
            return msgspec.convert(json.loads(text), schema)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise self.damaged(str(error)) from None

    def _read_head(self, size: int) -> tuple[str, str, _Head, int]:
        opening = self._store.read(self._name, 0, min(size, 128))
        version = _VERSION.match(opening)
        if version and int(version[1]) > VERSION:
            reason = f"the seal has version {int(version[1])}, and this samerun reads up to {VERSION}"
            raise UnsupportedError(reason, file=self.location, fix="Upgrade samerun.")
        line = _FIRST_LINE.match(opening)
        if line is None or line[1].decode() not in ALGORITHMS:
            raise self.damaged("its first line is not that of a seal")
        algorithm = line[1].decode()
        length = int(line[3])
        if line.end() + length > size:
            raise self.damaged("it is cut short")
        if length > _MOST_JSON_BYTES:
            raise UnsupportedError(f"the seal's head is over {_MOST_JSON_BYTES:,} bytes", file=self.location)
        text = self._store.read(self._name, line.end(), length)
        if digest_of(algorithm, text).hex() != line[2].decode():
            raise self.damaged("its list of files does not match its root digest")
        return algorithm, f"{algorithm}:{line[2].decode()}", self.parse(text, _Head), line.end() + length

    def _list_files(self, entries: list[_FileEntry]) -> dict[str, "SealedFile"]:
        files, position = {}, 0
        for entry in entries:
            if (entry.name != ONLY_FILE or len(entries) > 1) and {"", ".", ".."} & set(entry.name.split("/")):
                raise OutsideError(entry.name, file=self.location)
            if entry.name in files or not entry.blocks <= entry.size <= entry.blocks * BLOCK_BYTES:
                raise self.damaged(f"its entry for {entry.name} makes no sense")
            files[entry.name] = SealedFile(self, entry, position)
            position += entry.blocks * self.row.size + entry.labels
        if position != self._body_bytes or len(self._digests) != -(-position // _PAGE_BYTES):
            raise self.damaged(f"its body has {self._body_bytes:,} bytes, and should have {position:,}")
        return files

    def _page(self, index: int) -> bytes:
        page = self._pages.get(index)
        if page is None:
            start = index * _PAGE_BYTES
            page = self._store.read(self._name, self._body_offset + start, min(_PAGE_BYTES, self._body_bytes - start))
            if digest_of(self.algorithm, page).hex() != self._digests[index]:
                raise self.damaged(f"the page at byte {self._body_offset + start:,} does not match its digest")
            if len(self._pages) >= _MOST_CACHED_PAGES:
                self._pages.clear()
            self._pages[index] = page
        return page


class SealedFile:
    """What a seal says of one file."""

    def __init__(self, seal: Seal, entry: _FileEntry, position: int) -> None:
        self.seal = seal
        self.size = entry.size
        self.role = entry.role
        self._entry = entry
        self._position = position

    def blocks(self, span: Span) -> Iterator[tuple[Span, bytes]]:
        """The blocks that overlap `span`, which lies within the file, each with its digest."""
        first = bisect_right(range(self._entry.blocks), span[0], key=self._end) if span[0] else 0
        start = self._end(first - 1) if first else 0
        rows = self._rows(first)
        while start < span[1]:
            end, digest = next(rows, (start, b""))
            if not start < end <= min(start + BLOCK_BYTES, self.size):
                raise self.seal.damaged(f"its blocks of {self._entry.name or 'the file'} are out of order")
            yield (start, end), digest
            start = end

    def labels(self) -> list[Label]:
        if not self._entry.labels:
            return []
        packed = self.seal.read(self._position + self._entry.blocks * self.seal.row.size, self._entry.labels)
        try:
            text = zlib.decompressobj().decompress(packed, _MOST_JSON_BYTES)
        except zlib.error as error:
            raise self.seal.damaged(str(error)) from None
        labels = self.seal.parse(text, list[Label])
        if not all(map(self._is_possible, labels)):
            raise self.seal.damaged(f"its labels of {self._entry.name or 'the file'} make no sense")
        return labels

    def _is_possible(self, label: Label) -> bool:
        start, shape = label.start or (), label.shape or ()
        numbers = (label.offset, label.length, *start, *shape)
        in_range = min(numbers) >= 0 and max(numbers) < 1 << 63 and label.span[1] <= self.size
        return in_range and len(start) == len(shape) <= _MOST_DIMENSIONS

    def _end(self, index: int) -> int:
        return int.from_bytes(self.seal.read(self._position + index * self.seal.row.size, 8), "little")

    def _rows(self, first: int) -> Iterator[tuple[int, bytes]]:
        row = self.seal.row
        for index in range(first, self._entry.blocks, _RECORDS_PER_READ):
            count = min(_RECORDS_PER_READ, self._entry.blocks - index)
            yield from row.iter_unpack(self.seal.read(self._position + index * row.size, count * row.size))


def _to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _is_within_limits(text: bytes) -> bool:
    return len(text) < _MOST_JSON_BYTES and text.count(b",") <= _MOST_JSON_COMMAS
