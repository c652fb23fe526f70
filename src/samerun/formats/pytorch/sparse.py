"""A sparse tensor reads as the dense one that it stands for."""

import functools
import math
import threading
from typing import Any

import msgspec
import numpy as np

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.numbers import Array, numbers, rounded, widened
from samerun.core.pieces import Piece, whole_piece
from samerun.core.reader import Reader
from samerun.core.source import Range, Source
from samerun.formats.base import nodes
from samerun.formats.base.files import MALFORMED, explain
from samerun.formats.base.nodes import Global, Object
from samerun.formats.base.part import tensor_shape
from samerun.storage.expanded import Derived

_LARGEST_DENSE_BYTES = 1 << 30
_MOST_STORED_ELEMENTS = 4 << 20
_COMPRESSED = ("torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc")

_Stored = tuple[DType, Shape, tuple[Piece, ...]]


def sparse_array(layout: str, data: tuple[Any, ...]) -> Any:
    if layout != "torch.sparse_coo" and layout not in _COMPRESSED:
        raise UnsupportedError(f"unknown sparse layout {layout}")
    names = ("compressed_indices", "plain_indices", "values") if layout in _COMPRESSED else ("indices", "values")
    arrays, shape = data[: len(names)], tensor_shape(data[len(names)])
    dtype = arrays[-1].dtype
    stored = max(math.prod(array.shape) for array in arrays)
    if math.prod(shape) * dtype.itemsize > _LARGEST_DENSE_BYTES or stored > _MOST_STORED_ELEMENTS:
        return Object(Global(layout), state={**dict(zip(names, arrays, strict=True)), "shape": shape})
    file = arrays[-1].pieces[0].file
    pieces = []
    for array in arrays:
        pieces += [piece for piece in array.pieces if piece.file == file]
    start = min(piece.offset for piece in pieces)
    end = max(piece.offset + piece.length for piece in pieces)
    encoding = _Sparse(layout, tuple((array.dtype, array.shape, tuple(array.pieces)) for array in arrays))
    return nodes.Array(dtype, shape, [Piece((0,) * len(shape), shape, file, start, end - start, None, encoding)])


class _Sparse(msgspec.Struct, frozen=True):
    layout: str
    arrays: tuple[_Stored, ...]

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        entries = _cached(source.token, self, piece.shape)
        with entries.lock:
            if entries.found is None:
                try:
                    entries.found = self._entries(source, piece.shape, dtype)
                except MALFORMED as error:
                    reason = f"a sparse tensor is malformed ({explain(error)})"
                    file = source.describe(piece.file)
                    raise DamageError(reason, file=file, offset=piece.offset, length=piece.length) from None
        dense = msgspec.structs.replace(whole_piece(piece.shape, dtype.itemsize, "", 0), start=piece.start)
        return _Dense(source, Range(piece.file, piece.offset, piece.length), dense.length, *entries.found), dense

    def _entries(self, source: Source, shape: Shape, dtype: DType) -> tuple[Array, Array]:
        """The sorted positions in the flattened tensor that are stored, and their items."""
        *indices, items = (Reader(source).read(Tensor((), *stored).window()) for stored in self.arrays)
        indices = [numbers(stored[0], index).astype("i8") for stored, index in zip(self.arrays, indices, strict=False)]
        if not items.size:
            return np.empty(0, "i8"), items.reshape(-1)
        if self.layout in _COMPRESSED:
            axes, items = _coordinates(self.layout, indices[0], indices[1], items)
        else:
            axes = list(indices[0])
        if items.shape[1:] != shape[len(axes) :]:
            raise ValueError("its values do not fit its shape")
        inner = math.prod(items.shape[1:])
        outer = np.ravel_multi_index(tuple(axes), shape[: len(axes)]) if axes else np.zeros(len(items), "i8")
        positions = (outer[:, None] * inner + np.arange(inner)).reshape(items.size)
        order = np.argsort(positions, kind="stable")
        return _summed(positions[order], items.reshape(-1)[order], dtype)


class _Entries:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.found: tuple[Array, Array] | None = None


@functools.lru_cache(maxsize=2)
def _cached(token: str, sparse: _Sparse, shape: Shape) -> _Entries:
    return _Entries()


def _coordinates(layout: str, compressed: Array, plain: Array, items: Array) -> tuple[list[Array], Array]:
    """A compressed layout as COO: a list of indices for each sparse axis, and one row of items for each index."""
    batch, count = plain.shape[:-1], plain.shape[-1]
    lengths = np.diff(compressed).reshape(-1, compressed.shape[-1] - 1)
    if (lengths < 0).any() or (lengths > count).any() or (lengths.sum(axis=1) != count).any():
        raise ValueError("its compressed indices do not count its values")
    major = np.repeat(np.tile(np.arange(lengths.shape[1]), len(lengths)), lengths.reshape(-1))
    rows, columns = (major, plain.reshape(-1)) if layout.endswith("r") else (plain.reshape(-1), major)
    batches = np.unravel_index(np.repeat(np.arange(len(lengths)), count), batch) if batch else ()
    items = items.reshape(plain.size, *items.shape[plain.ndim :])
    if "_bs" not in layout:
        return [*batches, rows, columns], items
    block, down, across = np.indices(items.shape[:3]).reshape(3, -1)
    inside = [rows[block] * items.shape[1] + down, columns[block] * items.shape[2] + across]
    return [*(axis[block] for axis in batches), *inside], items.reshape(len(block), *items.shape[3:])


def _summed(positions: Array, items: Array, dtype: DType) -> tuple[Array, Array]:
    """The positions once each, with the items of a repeated one added up."""
    unique, first, group = np.unique(positions, return_index=True, return_inverse=True)
    if len(unique) == len(positions):
        return positions, items
    if dtype.name == "bfloat16":
        sums = rounded(np.bincount(group, widened(dtype, items)), dtype).astype("f4")
        return unique, (sums.view("u4") >> 16).astype("u2")
    if dtype.kind != "int" and dtype.numpy[0] not in "fc":
        raise UnsupportedError(f"a sparse {dtype.name} tensor repeats its indices")
    sums, later = items[first].view(dtype.numpy), np.ones(len(items), bool)
    later[first] = False
    with np.errstate(all="ignore"):
        np.add.at(sums, group[later], items[later].view(dtype.numpy))
    return unique, sums.view(dtype.bits)


class _Dense(Derived):
    def __init__(self, source: Source, span: Range, size: int, positions: Array, items: Array) -> None:
        super().__init__(source, span, size)
        self._positions, self._items = positions, items

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        out, first = np.frombuffer(buffer, self._items.dtype), offset // self._items.itemsize
        low, high = np.searchsorted(self._positions, [first, first + len(out)])
        out.view("u1")[:] = 0
        out[self._positions[low:high] - first] = self._items[low:high]
