"""A DCP folder, at any world size and layout."""

import itertools
from typing import Any, cast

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
from samerun.formats.dcp.items import Item, largest_item
from samerun.formats.dcp.metadata import Metadata, Place, chunk_box, read_metadata
from samerun.formats.pytorch.archive import load_saved
from samerun.formats.registry import module_for, unrecognised

_PLAIN = Item()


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


class _Reader:
    def __init__(self, folder: Folder) -> None:
        self.part = Part("dcp")
        self._folder = folder
        self._tensors: dict[str, Tensor] = {}
        self._objects: dict[str, tuple[KeyPath, list[Place]]] = {}
        self._files: dict[str, File | None] = {}
        self._ends: dict[str, int] = {}

    def add(self, metadata: Metadata, file: File) -> None:
        if (
            sum(len(entry.get("chunks", ())) for entry in metadata.entries.values())
            > 2 * len(metadata.places) + 100_000
        ):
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
        for name, file in self._files.items():
            end = self._ends[name]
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
        pieces, compressed = cast(list[Piece], tensor.pieces), Item(True, tensor.nbytes)
        for start, size in dict.fromkeys(map(chunk_box, entry["chunks"])):
            place = metadata.places.get((name, start))
            if 0 in size:
                if place:
                    self._file(place)
                continue
            if any(first + count > whole for first, count, whole in zip(start, size, shape, strict=True)):
                raise ValueError(f"a chunk of {name} lies outside the tensor")
            if place is None:
                continue  # Shared code reports the gap.
            file, base = self._file(place)
            kind = f"zip:zstd:{largest_item(size, dtype)}" if place.compressed else "zip"
            offset = base + place.offset
            pieces.append(
                Piece(start, size, file, offset, place.length, None, compressed if place.compressed else _PLAIN)
            )
            self.part.guards.append(Guard(kind, file, offset, place.length))

    def _file(self, place: Place) -> tuple[str, int]:
        """The name in the store of the item's file, and where that file starts."""
        name = place.file
        if name not in self._files:
            self._files[name] = self._folder.take(name) if self._folder.find(name) else None
            self._ends[name] = 0
        self._ends[name] = max(self._ends[name], place.offset + place.length)
        file = self._files[name]
        return (file.name, file.offset) if file else (f"{self._folder.path}/{name}".lstrip("/"), 0)

    def _add_objects(self) -> None:
        items = []
        for name, (path, places) in self._objects.items():
            for place in places:
                self._file(place)
                if (file := self._files[place.file]) and place.offset + place.length <= file.size:
                    items.append((name, path, place, file.slice(place.offset, place.length)))
        seen: dict[str, tuple[Part, File]] = {}
        files = preloaded([item[3] for item in items], lambda file: [file.span] if file.size < 1 << 20 else [])
        for (name, path, place, _), file in zip(items, files, strict=True):
            with self.part.surviving():
                self._add_object(_object(file, name, path, place.compressed, self.part), file, name, seen)

    def _add_object(self, found: Part, file: File, name: str, seen: dict[str, tuple[Part, File]]) -> None:
        """With per-rank metadata every rank saves its own copy."""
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
    blob.adopt(part)
    part.guards = []
    if inner.head().startswith(zips.MAGIC):
        whole.guards.append(guard)
    return part
