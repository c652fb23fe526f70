"""Checking the checksums that a format carries itself."""

from collections.abc import Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from samerun.core.checkpoint import Guard
from samerun.core.errors import DamageError
from samerun.formats.base import zip_frames
from samerun.formats.base.blobs import Blob, Wrapping
from samerun.formats.base.files import File
from samerun.formats.base.zips import Zip, crc_mismatch
from samerun.storage import Store
from samerun.storage.expanded import Held, bounded

_CHUNK = 256 << 10


class Checked(NamedTuple):
    vouched: bool
    """Whether checksums cover the guard's contents. If not, the writer stored none."""
    damage: list[DamageError]


class Checksum(NamedTuple):
    name: str
    offset: int
    length: int
    crc: int


def check_guard(source: Store, guard: Guard) -> Checked:
    """Raises ReadError when a read fails, which is not damage."""
    kind, _, detail = guard.kind.partition(":")
    try:
        file = File.whole(source, guard.file).slice(guard.offset, guard.length)
        return _CHECKS[kind](file, detail)
    except DamageError as error:
        if error.offset is None:
            error.offset, error.length = guard.offset, guard.length
        return Checked(True, [error])


def stored_crc(guard: Guard) -> Checksum | None:
    """For a caller that reads the bytes anyway: the plain CRC-32 that is all there is to this guard, if so."""
    if not guard.kind.startswith("entry::"):
        return None
    _, _, crc, skip, stored, _, name = guard.kind.split(":", 6)
    return Checksum(name, guard.offset + int(skip), int(stored), int(crc))


def entry_guards(source: Store, guard: Guard) -> list[Guard]:
    """A large DCP item as one guard for each entry of its zip, so that it can be split. Other guards stay whole."""
    if guard.kind != "zip":
        return [guard]
    return list(Zip(File.whole(source, guard.file).slice(guard.offset, guard.length)).guards())


def _entry(file: File, detail: str) -> Checked:
    codec, crc, skip, stored, size, name = detail.split(":", 5)
    return Checked(True, _mismatch(file.slice(int(skip), int(stored)), codec, int(crc), int(size), name))


def _mismatch(data: File, codec: str, crc: int, size: int, name: str) -> list[DamageError]:
    found = length = 0
    for chunk in bounded(data.store, data.span, codec, size) if codec else _chunks(data):
        found, length = zlib_ng.crc32(chunk, found), length + len(chunk)
    return [] if (found, length) == (crc, size) else [crc_mismatch(name, data)]


def _zip(file: File, detail: str) -> Checked:
    """A DCP item. The detail is the codec that it is wrapped in, if any, and its largest size."""
    codec, _, most = detail.partition(":")
    inner = file
    try:
        if codec:
            inner = Blob(file, Wrapping(codec, int(most))).open()
        elif file.size <= _CHUNK:  # One read rather than twenty.
            data = file.read()
            if zip_frames.is_sound(data):
                return Checked(True, [])
            inner = File.whole(Held(file.store, file.span, data), "")
        zip = Zip(inner)
        zip.locate_all()
        damage = []
        for entry in zip.entries.values() if zip.has_crcs else ():
            blob = zip.blob(entry.name)
            entry_codec = blob.wrapping.codec if blob.wrapping else ""
            damage += _mismatch(blob.file, entry_codec, entry.crc, entry.size, entry.name)
        vouched = zip.has_crcs
        if vouched and not damage and inner.size <= _CHUNK:
            zip_frames.learn(zip)
    except DamageError as fault:
        damage, vouched = [fault], True
    for error in damage:
        if codec or error.offset is None:
            error.offset, error.length, error.kind = file.offset, file.size, "corrupt"
        elif inner is not file:
            error.offset += file.offset
    return Checked(vouched, damage)


def _stream(file: File, codec: str) -> Checked:
    """A compressed file, and the checksums of what it holds."""
    from samerun.formats import compressed

    inner, part = compressed.contents(file, codec)
    damage = []
    for guard in part.guards:
        damage += check_guard(inner.store, guard).damage
    for error in damage:
        error.offset, error.length = file.offset, file.size
    whole = bool(part.guards) and part.format in ("torch.save", "npz")
    return Checked(whole or compressed.has_checksum(file, codec), damage)


def _ocdbt(file: File, detail: str) -> Checked:
    """A node of Orbax's B-tree, which holds the chunks of small arrays."""
    from samerun.formats.orbax.ocdbt import decode

    decode(file, "btreenode")
    return Checked(True, [])


def _chunks(file: File) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(file.size, _CHUNK)))
    for start in range(0, file.size, _CHUNK):
        chunk = buffer[: file.size - start]
        file.store.read_into(file.name, file.offset + start, chunk)
        yield chunk


_CHECKS = {"entry": _entry, "zip": _zip, "stream": _stream, "ocdbt": _ocdbt}
