"""What a format says of its files: tensors, plain values, and any signs of an unfinished save."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from samerun.core.boxes import Box, Shape, intersect, miscovered
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError, UsageError
from samerun.core.numbers import Array, numbers
from samerun.core.pieces import Piece, Window
from samerun.core.source import Source

KeyPath = tuple[Any, ...]
"""The steps from the root to a leaf: dict keys as they were (`1` is not `"1"`), list positions, attribute names."""


def join_key(path: KeyPath) -> str:
    if len(path) == 1 and type(path[0]) is str:
        return path[0]
    return ".".join(map(str, path))


class Tensor(msgspec.Struct, eq=False, gc=False):
    """Pieces lie inside `grid`; the format makes sure of that. They may leave gaps or overlap, which is found here."""

    path: KeyPath
    dtype: DType
    shape: Shape
    pieces: Sequence[Piece]

    def __repr__(self) -> str:
        return f"<Tensor {self.key}: {self.dtype.name}{list(self.shape)}>"

    @property
    def key(self) -> str:
        return join_key(self.path)

    @property
    def grid(self) -> Shape:
        """The shape in items, which pieces and boxes count in."""
        return self.shape if self.dtype.block == 1 else (*self.shape[:-1], self.shape[-1] // self.dtype.block)

    @property
    def nbytes(self) -> int:
        dtype = self.dtype
        return math.prod(self.shape if dtype.block == 1 else self.grid) * dtype.itemsize

    def is_partitioned(self) -> bool:
        """True if each item lies in exactly one piece."""
        pieces = self.pieces
        return (len(pieces) == 1 and pieces[0].shape == self.shape) or not self._faults()

    def gaps(self) -> list[Box]:
        """The parts that no piece covers."""
        return [] if self.is_partitioned() else [box for box, copies in self._faults() if copies == 0]

    def window(self, box: Box | None = None) -> Window:
        """All of the tensor, or a box of it, ready to read. Raises DamageError if the tensor has a gap."""
        is_partitioned = self.is_partitioned()
        gaps = () if is_partitioned else self.gaps()
        if gaps:
            more = f" and {len(gaps) - 1:,} more parts" if len(gaps) > 1 else ""
            raise DamageError(f"no piece holds {self.key}{gaps[0]}{more}", kind="incomplete")
        pieces = self.pieces if box is None else [piece for piece in self.pieces if intersect(piece, box)]
        return Window(self.key, self.dtype, box or Box.whole(self.grid), pieces, not is_partitioned)

    def _faults(self) -> Sequence[tuple[Box, int]]:
        starts, shapes = tuple([piece.start for piece in self.pieces]), tuple([piece.shape for piece in self.pieces])
        return _miscovered(self.grid, starts, shapes)


@functools.lru_cache(maxsize=64)
def _miscovered(grid: Shape, starts: tuple[Shape, ...], shapes: tuple[Shape, ...]) -> list[tuple[Box, int]]:
    """Cached, since a checkpoint's tensors are sharded in few different ways, however many pieces they have."""
    return list(miscovered(grid, list(map(Box, starts, shapes))))


class Value(NamedTuple):
    """A leaf that is no tensor: None, a bool, number, str or bytes, or an empty `{}` or `[]`.

    Anything else becomes such leaves, or a str that spells it out in full.
    """

    path: KeyPath
    value: Any
    file: str = ""

    @property
    def key(self) -> str:
        return join_key(self.path)


class Guard(NamedTuple):
    """A byte range that carries its format's own checksums. `kind` says how to check them: "zip", "gzip", ..."""

    kind: str
    file: str
    offset: int
    length: int
    key: KeyPath = ()
    """The plain value that the range holds, if it holds just one."""


@dataclass(kw_only=True, eq=False, repr=False)
class Checkpoint:
    """The contents of a file or folder, described from its headers. No tensor has been read."""

    location: str
    format: str
    source: Source
    tensors: list[Tensor] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    flaws: list[DamageError] = field(default_factory=list)
    """Damage and signs of an unfinished save that the headers show. With any, the contents may be partial."""
    unread: dict[str, str] = field(default_factory=dict)
    """Files that are not part of the description, each with the reason."""
    guards: list[Guard] = field(default_factory=list)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of all the tensors."""
        return sum([tensor.nbytes for tensor in self.tensors])

    def __repr__(self) -> str:
        return f"<Checkpoint {self.location}: {self.format}, {len(self.tensors)} tensors, {len(self.values)} values>"

    def read(self, key: str) -> Array:
        """A whole tensor as a NumPy array. Float types that NumPy lacks come as float32, which holds them exactly."""
        from samerun.core.reader import Reader

        matches = [tensor for tensor in self.tensors if tensor.key == key]
        if len(matches) != 1:
            raise UsageError(f"{len(matches) or 'no'} tensors have the key {key}", file=self.location)
        dtype = matches[0].dtype
        items = Reader(self.source).read(matches[0].window())
        return items.view("?") if dtype.name == "bool" else numbers(dtype, items)
