"""An item of a .distcp file is a torch.save zip of its own, perhaps inside a zstd frame."""

import functools
import math
from typing import Any

import msgspec

from samerun.core.boxes import Shape
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError, SamerunError
from samerun.core.pieces import Piece
from samerun.core.source import Range, Source
from samerun.formats.base import nodes
from samerun.formats.base.blobs import Blob
from samerun.formats.base.files import File
from samerun.formats.base.zips import Zip
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.archive import Archive
from samerun.formats.pytorch.tensors import BUILDERS, storage_dtype, storage_in
from samerun.storage import Store
from samerun.storage.expanded import Held, expanded
from samerun.storage.memory import MemoryStore

_ONE_READ = 32 << 10
_LARGEST_PICKLE = 1 << 10


class Item(msgspec.Struct, frozen=True):
    """The encoding of a chunk. Its zip is parsed only when the chunk is read."""

    compressed: bool = False
    room: int = 0

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        assert isinstance(source, Store)
        span = Range(piece.file, piece.offset, piece.length)
        source.require(*span)
        if self.compressed:
            store = expanded(source, span, "zstd", largest_item(piece.shape, dtype), room=self.room)
        elif piece.length <= _ONE_READ:
            store = Held(source, span, source.read(*span))
        else:
            store = source
        file = File(source, *span) if store is source else File.whole(store, "")
        try:
            with file.parsing("a chunk"):
                inner = _chunk(file, piece, dtype)
        except DamageError as error:
            where = f"the item at byte {piece.offset:,} is damaged: {error.reason}"
            raise DamageError(
                where, file=source.describe(piece.file), offset=piece.offset, length=piece.length
            ) from None
        return inner.encoding.open(store, inner, dtype) if inner.encoding else (store, inner)


def largest_item(shape: Shape, dtype: DType) -> int:
    """The writer clones a chunk whose storage is larger than itself, so only the zip adds to its size."""
    return math.prod(shape) * dtype.itemsize + (64 << 10)


def _chunk(file: File, piece: Piece, dtype: DType) -> Piece:
    archive = Archive(Zip(file))
    zip, pickle, data = archive.zip, archive.prefix + "data.pkl", archive.prefix + "data/0"
    found: Any = None
    if data in zip.entries and not zip.entries[data].method and zip.entries[pickle].size <= _LARGEST_PICKLE:
        found = _plain_chunk(zip.read(pickle), zip.entries[data].size, archive.swap)
    offset = zip.blob(data).file.offset if found else 0
    found = found or archive.load()
    if not isinstance(found, nodes.Array) or (found.dtype, found.shape) != (dtype, piece.shape):
        held = f"{found.dtype.name}{list(found.shape)}" if isinstance(found, nodes.Array) else "no tensor"
        raise file.damaged(f"it holds {held}, and the metadata says {dtype.name}{list(piece.shape)}")
    [inner] = found.pieces
    return msgspec.structs.replace(inner, start=piece.start, file=file.name, offset=inner.offset + offset)


class _OtherError(Exception):
    pass


@functools.lru_cache(maxsize=4096)
def _plain_chunk(pickle: bytes, size: int, swap: bool) -> nodes.Array | None:
    """Chunks of one shape have the same pickle, so it is run once: for a storage at offset 0."""
    store = MemoryStore("a chunk", {"": pickle})

    def storage(identifier: Any) -> Any:
        if identifier[2] != "0":
            raise _OtherError
        return storage_in(Blob(File(store, "storage", 0, size)), storage_dtype(identifier[1]), identifier[4], swap=swap)

    try:
        found = Machine(File.whole(store, ""), BUILDERS, storage).load()
    except (_OtherError, SamerunError):
        return None
    plain = type(found) is nodes.Array and found.pieces[0].encoding is None and found.pieces[0].file == "storage"
    return found if plain else None
