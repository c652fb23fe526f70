"""What a format returns."""

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Guard, KeyPath, Tensor, Value
from samerun.core.dtypes import dtype_named
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.pieces import moved, whole_piece
from samerun.core.words import some
from samerun.formats.base import limits
from samerun.formats.base.blobs import Blob
from samerun.formats.base.files import File
from samerun.formats.base.tree import describe_tree

Shard = tuple[Iterable[int], Iterable[int], File]


@dataclass(eq=False)
class Part:
    """One state that loads on its own: a file, or the files that are shards of it."""

    format: str
    name: KeyPath = ()
    """What its keys start with in its folder, unless it is the only set of tensors there."""
    _: KW_ONLY
    tensors: list[Tensor] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    flaws: list[DamageError] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)
    suffixed: str = ""
    """Its name with the file's suffix, for when another part has the same name."""
    spent: int = 0
    """How much of `limits.DESCRIPTION_BYTES` it has used."""

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """Damage within this ends the block and becomes a flaw."""
        try:
            yield
        except DamageError as flaw:
            self.flaws.append(flaw)

    def add_tensor(self, path: KeyPath | str, dtype: str, shape: Iterable[int], shards: Iterable[Shard]) -> None:
        """Each shard is its start, its shape, and the bytes that hold it: little-endian, in C order."""
        tensor = Tensor(_key_path(path), dtype_named(dtype), tensor_shape(map(operator.index, shape)), [])
        pieces = []
        for start, size, data in shards:
            piece = whole_piece(tensor_shape(map(operator.index, size)), tensor.dtype.itemsize, data.name, data.offset)
            if piece.length != data.size:
                raise data.damaged(f"a shard of {tensor.key} has {data.size:,} bytes and should have {piece.length:,}")
            pieces.append(moved(piece, shape_of(map(operator.index, start)), tensor.shape))
        tensor.pieces = pieces
        self.tensors.append(tensor)

    def add_values(self, path: KeyPath | str, state: Any, file: File) -> None:
        """Nested dicts and lists of plain values, which were parsed from `file`."""
        describe_tree(self, state, file.name, _key_path(path))

    def wrapped_in(self, blob: Blob) -> "Part":
        """Make this part, which describes `blob.open()`, describe the file that the blob lies in."""
        if blob.wrapping is not None:
            for tensor in self.tensors:
                tensor.pieces = [blob.wrapping.around(piece, blob.file.span) for piece in tensor.pieces]
            self.values = [value._replace(file=blob.file.name) for value in self.values]
            self.guards = []
            for flaw in self.flaws:
                flaw.offset, flaw.length = blob.file.offset, blob.file.size
        return self

    def include(self, other: "Part", prefix: KeyPath = ()) -> None:
        """Move all of another part into this one."""
        if prefix:
            for tensor in other.tensors:
                tensor.path = prefix + tensor.path
        self.tensors += other.tensors
        self.values += [Value(prefix + path, value, file) for path, value, file in other.values]
        self.flaws += other.flaws
        self.guards += [guard._replace(key=prefix + guard.key) if guard.key else guard for guard in other.guards]
        self.unread |= other.unread


def _key_path(path: KeyPath | str) -> KeyPath:
    return (path,) if isinstance(path, str) else tuple(path)


class NeedsNeighboursError(UnsupportedError):
    """A file keeps tensors in others. `names` are their paths from its folder, as the pieces of `part` have them."""

    def __init__(self, model: File, part: Part, names: list[str]) -> None:
        reason = f"its tensors lie in {some(names)}"
        super().__init__(reason, file=model.store.describe(model.name), fix="Give the folder that holds them.")
        self.model = model
        self.part = part
        self.names = names


def natural_number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a size or an offset is not a whole number from 0 up")
    return value


def text_of(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def shape_of(sizes: Iterable[Any]) -> Shape:
    """A shape, strides or offsets that a file claims, checked."""
    shape = tuple(map(natural_number, sizes))
    if len(shape) > limits.DIMENSIONS:
        raise UnsupportedError(f"a tensor has {len(shape):,} dimensions; the limit is {limits.DIMENSIONS}")
    return shape


def tensor_shape(sizes: Iterable[Any]) -> Shape:
    shape = shape_of(sizes)
    # Even an empty NumPy array refuses a shape whose other axes overflow.
    if math.prod(filter(None, shape)) >= 1 << 58:
        raise UnsupportedError(f"a tensor claims the impossible shape {list(shape)}")
    return shape
