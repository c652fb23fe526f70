"""An item of a .distcp file is a torch.save zip of its own, perhaps inside a zstd frame."""

import math
from typing import NamedTuple

import msgspec

from samerun.core.boxes import Shape
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError, SamerunError
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array
from samerun.core.pieces import Piece
from samerun.core.source import Range, Source
from samerun.formats.base import nodes
from samerun.formats.base.files import File
from samerun.formats.base.zips import Zip
from samerun.formats.pytorch.archive import Archive
from samerun.storage import Store
from samerun.storage.expanded import Held, expanded
from samerun.storage.memory import MemoryStore

_ONE_READ = 32 << 10
_LONGEST_END = 8 << 10
_MOST_TEMPLATES = 1024


class ItemEncoding(msgspec.Struct, frozen=True):
    """The encoding of a chunk. Its zip is parsed only when the chunk is read."""

    compressed: bool = False
    room: int = 0

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        assert isinstance(source, Store)
        span = Range(piece.file, piece.offset, piece.length)
        source.require(*span)
        if self.compressed:
            file = File.whole(expanded(source, span, "zstd", largest_item(piece.shape, dtype), room=self.room), "")
        elif piece.length <= _ONE_READ:
            file = File(Held(source, span, source.read(*span)), "", 0, piece.length)
        else:
            file = File(source, *span)
        template = _templates.get((file.size, dtype, piece.shape))
        if template and template.fits(file):
            offset = file.offset + len(template.head)
            return file.store, msgspec.structs.replace(template.piece, start=piece.start, file=file.name, offset=offset)
        try:
            with file.parsing("a chunk"):
                inner = msgspec.structs.replace(_parse(file, piece.shape, dtype), start=piece.start)
        except DamageError as error:
            reason = f"the item at byte {piece.offset:,} is damaged: {error.reason}"
            raise DamageError(
                reason, file=source.describe(piece.file), offset=span.offset, length=span.length
            ) from None
        return inner.encoding.open(file.store, inner, dtype) if inner.encoding else (file.store, inner)

    def open_rows(self, rows: Array, shape: Shape, dtype: DType) -> tuple[int, Shape | None, Array] | None:
        if self.compressed:
            return None
        key = rows.shape[1], dtype, shape
        first = File.whole(MemoryStore("", {"": rows[0].data}), "")
        template = _templates.get(key)
        if not (template and template.fits(first)):
            try:
                with first.parsing("a chunk"):
                    _parse(first, shape, dtype)
            except SamerunError:
                return None  # Opening it alone names its file.
        template = _templates.get(key)
        if template is None or template.piece.transforms:
            return None
        return len(template.head), template.piece.strides, template.fitting(rows)


def largest_item(shape: Shape, dtype: DType) -> int:
    """The most bytes that a chunk's item can have. The writer clones a view, so only the zip adds to its size."""
    return math.prod(shape) * dtype.itemsize + (64 << 10)


class _Template(NamedTuple):
    """What the items of chunks of one shape share. Comparing with it costs a tenth of parsing an item."""

    piece: Piece
    head: bytes
    """All that comes before the data."""
    directory: int
    length: int
    mask: int
    """The directory's bits, but for the CRCs of the entries other than the pickle."""

    def fits(self, file: File) -> bool:
        if file.store.read(file.name, file.offset, len(self.head)) != self.head:
            return False
        directory = file.store.read(file.name, file.offset + file.size - self.length, self.length)
        return int.from_bytes(directory) & self.mask == self.directory

    def fitting(self, rows: Array) -> Array:
        """As `fits`, for each row of bytes."""
        head = np.frombuffer(self.head, "u1")
        directory = np.frombuffer(self.directory.to_bytes(self.length), "u1")
        mask = np.frombuffer(self.mask.to_bytes(self.length), "u1")
        same_head = (rows[:, : len(head)] == head).all(axis=1)
        return np.asarray(same_head & (rows[:, -self.length :] & mask == directory).all(axis=1))


_templates: dict[tuple[int, DType, Shape], _Template] = {}


def _parse(file: File, shape: Shape, dtype: DType) -> Piece:
    zip = Zip(file)
    archive = Archive(zip)
    archive.check_pickle()
    found = archive.load()
    if not isinstance(found, nodes.Array) or (found.dtype, found.shape) != (dtype, shape):
        held = f"{found.dtype.name}{list(found.shape)}" if isinstance(found, nodes.Array) else "no tensor"
        raise file.damaged(f"it holds {held}, and the metadata says {dtype.name}{list(shape)}")
    [piece] = found.pieces
    start, length = piece.offset - file.offset, file.size - zip.directory
    pickle = zip.blob(archive.prefix + "data.pkl").file
    if piece.encoding is None and pickle.offset + pickle.size <= piece.offset and max(start, length) <= _LONGEST_END:
        mask = bytearray(b"\xff" * length)
        for entry in zip.entries.values():
            if entry.name != archive.prefix + "data.pkl":
                mask[entry.crc_position : entry.crc_position + 4] = bytes(4)
        if len(_templates) >= _MOST_TEMPLATES:
            _templates.clear()
        bits, directory = int.from_bytes(mask), int.from_bytes(file.read(zip.directory))
        _templates[file.size, dtype, shape] = _Template(piece, file.read(0, start), directory & bits, length, bits)
    return piece
