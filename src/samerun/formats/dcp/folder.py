"""A DCP folder, at any world size and layout."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, cast

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Guard, KeyPath, Tensor, join_key
from samerun.core.dtypes import dtype_named
from samerun.core.errors import DamageError
from samerun.core.pieces import Piece
from samerun.formats.base import limits, zips
from samerun.formats.base.blobs import Blob, Wrapping
from samerun.formats.base.fetching import preloaded, with_heads
from samerun.formats.base.files import File, Folder
from samerun.formats.base.nodes import attributes_of
from samerun.formats.base.part import Part, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.dcp.items import ItemEncoding, largest_item
from samerun.formats.dcp.metadata import Metadata, Place, chunk_boxes, read_metadata
from samerun.formats.pytorch.archive import load_saved
from samerun.formats.registry import module_for, unrecognised

_PLAIN = ItemEncoding()


def describe_dcp(folder: Folder, mcore_data: dict[str, Any] | None = None) -> Part:
    """`mcore_data` is filled with what Megatron adds to the metadata."""
    reader = _Reader(folder)
    part = reader.part
    files = _metadata_files(part, folder)
    data_bytes = sum(file.size for file in folder.files.values())
    for _, file in with_heads(dict(enumerate(files))):
        with part.surviving():
            metadata = read_metadata(file, data_bytes)
            with file.parsing("DCP's metadata"):
                reader.add(metadata, file)
                if mcore_data is not None:
                    mcore_data |= metadata.mcore_data or {}
    reader.finish()
    for match in folder.matching(r".*\.distcp"):
        if folder.files[match[0]].size and not part.flaws:
            folder.skip(match[0], "DCP's metadata does not name it")
        else:
            folder.take(match[0])
    return part


def _metadata_files(part: Part, folder: Folder) -> list[File]:
    """`.metadata`, or with `use_collectives=False` one file for each rank."""
    ranks = {int(match[1]): folder.take(match[0]) for match in folder.matching(r"__(\d{1,9})\.metadata")}
    for match in folder.matching(r"(__\d+)?\.metadata\.tmp"):
        folder.take(match[0])
        part.flaws.append(folder.unfinished(f"{match[0]} was never renamed"))
    if ".metadata" in folder.files:
        return [folder.take(".metadata")]
    writers = {int(match[1]) for match in folder.matching(r"__(\d{1,9})_\d+\.distcp")} | ranks.keys()
    absent = next(rank for rank in itertools.count() if rank not in ranks)
    if not ranks and not part.flaws:
        part.flaws.append(folder.unfinished(".metadata, which DCP writes last, is missing"))
    elif ranks and absent <= max(writers):
        part.flaws.append(folder.unfinished(f"__{absent}.metadata is missing"))
    return list(ranks.values())


@dataclass(slots=True)
class _DataFile:
    file: File | None
    """None if it is missing."""
    name: str
    start: int
    """Its name and its first byte in the store."""
    end: int = 0
    """Where its last item ends."""


class _Reader:
    def __init__(self, folder: Folder) -> None:
        self.part = Part("dcp")
        self._folder = folder
        self._tensors: dict[str, Tensor] = {}
        self._objects: dict[str, tuple[KeyPath, list[Place]]] = {}
        self._files: dict[str, _DataFile] = {}

    def add(self, metadata: Metadata, file: File) -> None:
        chunks = sum(len(entry.get("chunks", ())) for entry in metadata.entries.values())
        if chunks > 2 * len(metadata.places) + 100_000:
            raise ValueError("it lists far more chunks than items")
        for name, entry in metadata.entries.items():
            path = metadata.paths.get(name, ())
            path = path if path and join_key(path) == name else (name,)
            if "chunks" in entry:
                self._add_tensor(name, path, entry, metadata)
            elif place := metadata.places.get((name, None)):
                self._objects.setdefault(name, (path, []))[1].append(place)
            else:
                self.part.flaws.append(file.damaged(f"the metadata does not say where {name} is", kind="incomplete"))

    def finish(self) -> None:
        self._add_objects()
        for name, data in self._files.items():
            file, end = data.file, data.end
            if file is None:
                self.part.flaws.append(self._folder.missing(name))
            elif end > file.size:
                self.part.flaws.append(file.cut_short(end) if file.size else unrecognised(file, ""))
            elif end < file.size and _holds_items(file.slice(end, file.size - end)):
                self.part.flaws.append(self._folder.unfinished(f"{name} is from another save than the metadata"))

    def _add_tensor(self, name: str, path: KeyPath, entry: dict[str, Any], metadata: Metadata) -> None:
        properties = entry["properties"].state
        dtype = properties[0] if type(properties) is tuple else attributes_of(properties)["dtype"]
        dtype, shape = dtype_named(dtype.name.removeprefix("torch.")), tensor_shape(entry["size"])
        if name not in self._tensors:
            self._tensors[name] = Tensor(path, dtype, shape, [])
            self.part.tensors.append(self._tensors[name])
        tensor = self._tensors[name]
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise self._folder.unsupported(f"the ranks saved {name} with different shapes or dtypes")
        pieces, compressed = cast(list[Piece], tensor.pieces), ItemEncoding(True, tensor.nbytes)
        boxes = chunk_boxes(entry["chunks"])
        if not _lie_inside(boxes, shape):
            raise ValueError(f"a chunk of {name} lies outside the tensor")
        for start, size in boxes:
            place = metadata.places.get((name, start))
            if place is None:
                continue  # Shared code reports the gap.
            data = self._data_file(place)
            if 0 in size:
                continue
            _, offset, length, is_compressed = place
            offset += data.start
            pieces.append(Piece(start, size, data.name, offset, length, None, compressed if is_compressed else _PLAIN))
            kind = f"zip:zstd:{largest_item(size, dtype)}" if is_compressed else "zip"
            self.part.guards.append(Guard(kind, data.name, offset, length))

    def _data_file(self, place: Place) -> _DataFile:
        name, offset, length, _ = place
        data = self._files.get(name)
        if data is None:
            file = self._folder.take(name) if self._folder.find(name) else None
            data = _DataFile(file, file.name, file.offset) if file else _DataFile(None, self._missing_name(name), 0)
            self._files[name] = data
        if offset + length > data.end:
            data.end = offset + length
        return data

    def _missing_name(self, name: str) -> str:
        return f"{self._folder.path}/{name}".lstrip("/")

    def _add_objects(self) -> None:
        items = []
        for name, (path, places) in self._objects.items():
            for place in places:
                _, offset, length, is_compressed = place
                file = self._data_file(place).file
                if file and offset + length <= file.size:
                    items.append((name, path, bool(is_compressed), file.slice(offset, length)))
        seen: dict[str, tuple[Part, File]] = {}
        files = preloaded([item[3] for item in items], lambda file: [file.span] if file.size < 1 << 20 else [])
        for (name, path, is_compressed, _), file in zip(items, files, strict=True):
            with self.part.surviving():
                self._add_object(_object(file, name, path, is_compressed, self.part), file, name, seen)

    def _add_object(self, found: Part, file: File, name: str, seen: dict[str, tuple[Part, File]]) -> None:
        """Add a byte item. With per-rank metadata every rank saves its own copy, and the copies must agree."""
        if name not in seen:
            seen[name] = found, file
            self.part.include(found)
            return
        first, other = seen[name]
        self.part.flaws += found.flaws
        if _outline(first) != _outline(found):
            raise file.damaged(f"replicas disagree: its copy of {name} differs from the one in {other.name}")
        for tensor, copy in zip(first.tensors, found.tensors, strict=True):
            tensor.pieces = [*tensor.pieces, *copy.pieces]


@functools.lru_cache(maxsize=32)
def _lie_inside(boxes: tuple[tuple[Shape, Shape], ...], shape: Shape) -> bool:
    for start, size in boxes:
        if all(size) and any(first + count > whole for first, count, whole in zip(start, size, shape, strict=True)):
            return False
    return True


def _holds_items(rest: File) -> bool:
    """Whether the bytes after a file's last item start or end as an item does. Loaders ignore any others."""
    return module_for(rest.head()) is not None or zips.is_ended(rest.read(max(rest.size - zips.END_BYTES, 0)))


def _outline(part: Part) -> str:
    return repr([*(value[:2] for value in part.values), *((t.path, t.dtype, t.shape) for t in part.tensors)])


def _object(file: File, name: str, path: KeyPath, compressed: bool, whole: Part) -> Part:
    """A byte item: anything that is no tensor, though it may hold some."""
    blob = Blob(file, Wrapping("zstd", limits.HEADER_BYTES) if compressed else None)
    part = Part("", spent=whole.spent)
    guard = Guard(f"zip:zstd:{limits.HEADER_BYTES}" if compressed else "zip", *file.span, path)
    try:
        inner = blob.open()
        with inner.parsing("the pickle"):
            describe_tree(part, load_saved(inner, part), inner.name, path)
    except DamageError as error:
        whole.guards.append(guard)  # It tells which value was lost.
        from samerun.formats.guards import check_guard

        flaw = file.damaged(f"the item {name} is damaged: {error.reason}", 0, file.size)
        for found in check_guard(file.store, guard).damage[:1]:  # So that verify sees one fault, not two.
            flaw.offset, flaw.length = found.offset, found.length
        raise flaw from None
    whole.spent = part.spent
    part.wrapped_in(blob)
    part.guards = []
    if inner.head().startswith(zips.MAGIC):
        whole.guards.append(guard)
    return part
