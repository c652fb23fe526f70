"""What a checkpoint's own headers say of each file: which bytes hold what, and what is wrong already."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from samerun.core import words
from samerun.core.boxes import Box
from samerun.core.checkpoint import Checkpoint, Guard, Tensor, join_key
from samerun.core.errors import DamageError, SamerunError, UnsupportedError, UsageError
from samerun.core.pieces import Piece
from samerun.core.source import Range
from samerun.formats import open_checkpoint
from samerun.formats.base.files import File, ForeignError
from samerun.formats.registry import describe_named, is_part_name, module_for, unrecognised
from samerun.integrity.damage import Damage, from_error
from samerun.integrity.selection import Selection
from samerun.seals import is_ours
from samerun.seals.labels import Label, Role, Spans
from samerun.storage import Location, Store

_ONE_FORMAT_SUFFIXES = (".pt", ".pth", ".safetensors", ".npy", ".npz", ".gguf")


@dataclass
class FileStructure:
    size: int
    """The size that the headers imply. A truncated file is shorter."""
    role: Role
    tensors: list[Tensor] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    """Each belongs to the tensor at the same position."""
    guards: list[Guard] = field(default_factory=list)

    def labels(self) -> list[Label]:
        labels = [_label(tensor, piece) for tensor, piece in zip(self.tensors, self.pieces, strict=True)]
        return labels + [Label(guard.offset, guard.length, join_key(guard.key)) for guard in self.guards if guard.key]

    def tensor_spans(self) -> Spans:
        return Spans((piece.offset, piece.offset + piece.length) for piece in self.pieces)


@dataclass
class Structure:
    format: str | None = None
    tensors: int = 0
    files: dict[str, FileStructure] = field(default_factory=dict)
    flaws: list[Damage] = field(default_factory=list)
    misnamed: list[Damage] = field(default_factory=list)
    """Files that are not what their suffix says: damaged, unless they are in a format of the user's own."""
    unread: list[str] = field(default_factory=list)
    refusal: SamerunError | None = None
    """The error that stopped the headers from being read, if it was not damage."""

    @property
    def is_foreign(self) -> bool:
        """Whether this is no kind of checkpoint that we know, rather than one that we cannot read."""
        return isinstance(self.refusal, ForeignError)

    def may_affect(self, flaw: Damage, selection: Selection, same_files_only: bool) -> bool:
        """False only if the flaw is known to lie outside the selection: damage to a header can hide any key."""
        wanted = selection.get(flaw.file or "")
        if wanted is None and same_files_only:
            return flaw.file is None and not flaw.keys
        if flaw.span is None or flaw.file not in self.files or (wanted and wanted.touches(flaw.span)):
            return True
        return not Spans(label.span for label in self.files[flaw.file].labels()).touches(flaw.span)


def read_structure(location: Location, store: Store, ranges: Sequence[Range] = ()) -> Structure:
    """Raises ReadError when a read fails. `ranges`, if given, are all that will be asked about."""
    structure = _read(location, store, ranges)
    if store.single and structure.is_foreign:
        [name] = store.files()
        file = File.whole(store, name)
        if name.endswith(_ONE_FORMAT_SUFFIXES) and module_for(file.head()) is None:
            suffix = name.rpartition(".")[2]
            structure.misnamed = [from_error(unrecognised(file, f"a .{suffix} file"), store)]
    elif not store.single:
        structure.misnamed = [flaw for flaw in structure.flaws if _is_foreign_but_for_its_name(flaw, store)]
        structure.flaws = [flaw for flaw in structure.flaws if flaw not in structure.misnamed]
    return structure


def _is_foreign_but_for_its_name(flaw: Damage, store: Store) -> bool:
    """True if the flaw is only that a file with a checkpoint's suffix starts like no format that we know."""
    if not flaw.file or flaw.file not in store.files():
        return False
    file = File.whole(store, flaw.file)
    if flaw.cause != "corrupt" or flaw.span != (0, 10):
        return False
    try:
        describe_named(file, flaw.file)
    except (DamageError, UnsupportedError) as error:
        return isinstance(error, ForeignError) and not flaw.file.endswith(".distcp") and is_part_name(flaw.file)
    return False


def _read(location: Location, store: Store, ranges: Sequence[Range]) -> Structure:
    try:
        try:
            return _structure_of(open_checkpoint(store), store)
        except ForeignError:
            from samerun.integrity.standalone_dcp import describe_standalone

            described = describe_standalone(location, store, ranges) if store.single else None
            if described:
                return _structure_of(described, store)
            raise
    except DamageError as error:
        return Structure(flaws=[from_error(error, store)])
    except (UnsupportedError, UsageError) as error:
        return Structure(refusal=error)


def _structure_of(checkpoint: Checkpoint, store: Store) -> Structure:
    others = {*checkpoint.unread, *(value.file for value in checkpoint.values)}
    files = {}
    for name, size in store.files().items():
        if not is_ours(name):
            files[name] = FileStructure(size, "other" if name in others else "index")

    def file_holding(part: Piece | Guard) -> FileStructure:
        """The part's file, with its size raised to include the part."""
        file = files.get(part.file) or files.setdefault(part.file, FileStructure(0, "data"))
        file.size = max(file.size, part.offset + part.length)
        return file

    for tensor in checkpoint.tensors:
        for piece in tensor.pieces:
            file = file_holding(piece)
            file.role = "data"
            file.tensors.append(tensor)
            file.pieces.append(piece)
    for guard in checkpoint.guards:
        file = file_holding(guard)
        if file.role == "index" and guard.kind == "zip":
            file.role = "other"
        file.guards.append(guard)
    flaws = [_with_lost_span(from_error(flaw, store), files, store) for flaw in checkpoint.flaws]
    if checkpoint.source is store:
        flaws += _gaps(checkpoint.tensors)
    return Structure(checkpoint.format, len(checkpoint.tensors), files, flaws, unread=list(checkpoint.unread))


def _with_lost_span(flaw: Damage, files: dict[str, FileStructure], store: Store) -> Damage:
    if flaw.span is None and flaw.cause in ("missing", "truncated") and flaw.file in files:
        size, needed = store.files().get(flaw.file, 0), files[flaw.file].size
        return flaw._replace(span=(size, needed)) if size < needed else flaw
    return flaw


def _gaps(tensors: list[Tensor]) -> Iterator[Damage]:
    gaps = []
    for tensor in tensors:
        gaps += [(tensor.key, box) for box in tensor.gaps()[:1]]
    if gaps:
        reason = f"no piece holds {words.some([f'{key}{box}' for key, box in gaps])}"
        yield Damage("incomplete", None, reason, keys=tuple(key for key, _ in gaps))


def _label(tensor: Tensor, piece: Piece) -> Label:
    start, shape, block = piece.start, piece.shape, tensor.dtype.block
    dense = piece.encoding is None and piece.length == math.prod(shape) * tensor.dtype.itemsize
    if piece.strides is not None:
        dense = dense and piece.is_contiguous(Box(start, shape))
    if block > 1:  # Within a block, bytes are not in the order of their elements.
        start = (*start[:-1], start[-1] * block)
        shape = (*shape[:-1], shape[-1] * block)
        dense = False
    return Label(piece.offset, piece.length, tensor.key, start, shape, dense)
