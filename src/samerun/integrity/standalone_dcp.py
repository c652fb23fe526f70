"""Describes one file of a DCP folder by itself, since a loader validates the files one at a time."""

import dataclasses
import itertools
import re
import struct
from collections.abc import Iterator, Sequence

from samerun.core.checkpoint import Checkpoint, Guard, Tensor
from samerun.core.errors import DamageError, DamageKind, NotFoundError
from samerun.core.source import Range
from samerun.formats import open_checkpoint
from samerun.formats.base.files import File
from samerun.formats.base.zips import END_BYTES, is_ended
from samerun.formats.dcp.metadata import read_metadata
from samerun.formats.registry import module_for
from samerun.storage import Location, Store, join, open_store, parent

_END64_BYTES = 98
_DATA_PER_METADATA_BYTE = 1000


def describe_standalone(location: Location, store: Store, ranges: Sequence[Range]) -> Checkpoint | None:
    """None for a file that is no part of DCP. Raises DamageError for metadata that is malformed."""
    [name] = store.files()
    file = File.whole(store, name)
    if re.fullmatch(r"(__\d+)?\.metadata", name):
        read_metadata(file, file.size * _DATA_PER_METADATA_BYTE)
        return Checkpoint(location=store.location, format="dcp", source=store)
    return _data_file(location, file, ranges) if name.endswith(".distcp") else None


def _data_file(location: Location, file: File, ranges: Sequence[Range]) -> Checkpoint | None:
    described = Checkpoint(location=file.store.location, format="dcp", source=file.store)
    # A loader asks for whole items, which are found without parsing metadata that may list a million.
    found = [list(_items(file, span.offset, span.offset + span.length)) for span in ranges]
    if ranges and all(items and items[-1].offset == span.offset for items, span in zip(found, ranges, strict=True)):
        described.guards = list(dict.fromkeys(itertools.chain.from_iterable(found)))
        return described
    in_folder = _from_folder_metadata(location, file)
    if in_folder:
        return in_folder
    if module_for(file.head()) not in (None, "zipped"):
        return None
    described.guards = list(_items(file, 0, file.size))
    lost = described.guards[-1].offset if described.guards else file.size
    if lost > min((span.offset for span in ranges), default=0):
        kind: DamageKind = "corrupt" if described.guards else "truncated"
        described.flaws.append(file.damaged(f"no item ends at byte {lost:,}", 0, lost, kind=kind))
    return described


def _from_folder_metadata(location: Location, file: File) -> Checkpoint | None:
    try:
        open_store(join(parent(location), ".metadata"))
        folder = open_checkpoint(parent(location))
    except (NotFoundError, DamageError):
        return None
    guards = [guard for guard in folder.guards if guard.file == file.name]
    if not guards:
        return None
    tensors = []
    for tensor in folder.tensors:
        pieces = [piece for piece in tensor.pieces if piece.file == file.name]
        if pieces:
            tensors.append(Tensor(tensor.path, tensor.dtype, tensor.shape, pieces))
    flaws = [flaw for flaw in folder.flaws if flaw.file == folder.source.describe(file.name)]
    for flaw in flaws:
        flaw.file = file.store.location
    return dataclasses.replace(folder, tensors=tensors, values=[], flaws=flaws, unread={}, guards=guards)


def _items(file: File, start: int, end: int) -> Iterator[Guard]:
    """The zips that lie back to back before `end`, last first, for as long as there are any."""
    while start < end <= file.size:
        length = _zip_length(file, end)
        if not length:
            return
        end -= length
        yield Guard("zip", file.name, end, length)


def _zip_length(file: File, end: int) -> int | None:
    """The length of the zip that ends at `end`, from its end record. None if no zip ends there."""
    tail = file.read(max(end - _END64_BYTES, 0), min(end, _END64_BYTES))
    if not is_ended(tail) or len(tail) < _END64_BYTES:
        return None
    if tail.startswith(b"PK\x06\x06"):
        length: int = sum(struct.unpack_from("<QQ", tail, 40)) + _END64_BYTES
    else:
        length = sum(struct.unpack_from("<II", tail, len(tail) - 10)) + END_BYTES
    return length if length <= end else None
