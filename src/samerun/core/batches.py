"""Reading many small pieces at once. Those that are stored alike become columns of offsets, and cost no call each."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from samerun.core.boxes import Box, Shape, c_strides
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array
from samerun.core.pieces import FramedEncoding, Piece, extent
from samerun.core.rows import Rows
from samerun.core.source import Source

_FEWEST_PIECES = 4  # fewer are read sooner one by one
_MOST_RUNS = 16  # more are read sooner in one call, from a table
_LONGEST_PIECE = 256 << 10
_MOST_STAGED_BYTES = 16 << 20
_LARGEST_OFFSET = 1 << 62

_storage_of = operator.attrgetter("shape", "length", "strides", "encoding", "transforms")


def read_runs(source: Source, tensors: Sequence[Sequence[Piece]], out: Rows) -> bool:
    """Read a row for each tensor, given by its pieces, if all are stored as they are in a few runs of neighbours.

    Otherwise returns False, having read nothing.
    """
    size = out.row_bytes
    starts: list[tuple[int, Piece]] = []
    file, end = "", -1
    for row, pieces in enumerate(tensors):
        piece = pieces[0]
        if len(pieces) > 1 or piece.strides or piece.encoding or piece.transforms:
            return False
        if piece.offset != end or piece.file != file:
            starts.append((row, piece))
            if len(starts) > _MOST_RUNS:
                return False
        file, end = piece.file, piece.offset + size
    stops = [row for row, _ in starts[1:]] + [out.count]
    for (row, piece), stop in zip(starts, stops, strict=True):
        source.read_into(piece.file, piece.offset, out.data[row * size : stop * size])
    return True


def read_pieces(source: Source, dtype: DType, box: Box, pieces: Sequence[Piece], rows: Array, out: Array) -> list[int]:
    """Copy each piece into its row of `out`, a C-order stack of arrays that each hold `box`. No two may overlap.

    Returns the positions of the pieces that must be read one by one: the unusual, the damaged, and any that `box` cuts.
    """
    done = np.zeros(len(pieces), bool)
    for positions in _alike(pieces):
        group = [pieces[position] for position in positions]
        starts = _starts(group) - np.array(box.start, "i8")
        inside = ((starts >= 0) & (starts + group[0].shape <= box.shape)).all(axis=1)
        if not inside.any():
            continue
        chosen = np.array(positions)[inside]
        firsts = rows[chosen] * box.volume + starts[inside] @ np.array(c_strides(box.shape), "i8")
        try:
            done[chosen] = _read_alike(source, dtype, list(itertools.compress(group, inside.tolist())), firsts, out)
        except DamageError:
            continue  # Reading them one by one tells which it is.
    return list(np.flatnonzero(~done).tolist())


def _alike(pieces: Sequence[Piece]) -> Iterator[list[int]]:
    """The positions of small pieces that differ only in where they lie, in groups of bounded size."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    end = 0
    for storage, neighbours in itertools.groupby(map(_storage_of, pieces)):
        start, end = end, end + len(list(neighbours))
        groups[storage] += range(start, end)
    for positions in groups.values():
        piece = pieces[positions[0]]
        if len(positions) < _FEWEST_PIECES or piece.transforms or not all(piece.shape):
            continue
        is_usual = piece.encoding is None or isinstance(piece.encoding, FramedEncoding)
        if is_usual and 0 < piece.length <= _LONGEST_PIECE:
            step = _MOST_STAGED_BYTES // piece.length
            yield from (positions[first : first + step] for first in range(0, len(positions), step))


def _starts(pieces: list[Piece]) -> Array:
    numbers = itertools.chain.from_iterable([piece.start for piece in pieces])
    return np.fromiter(numbers, "i8").reshape(len(pieces), len(pieces[0].shape))


def _read_alike(source: Source, dtype: DType, pieces: list[Piece], firsts: Array, out: Array) -> Array | bool:
    """`firsts` are the flat positions in `out` of the pieces' first items. Returns which of the pieces were read."""
    piece, shape = pieces[0], out.shape[1:]
    is_one_run = extent(piece.shape, c_strides(shape)) == math.prod(piece.shape)
    if piece.encoding is None and piece.strides is None and is_one_run:
        return _read_bytes(source, pieces, math.prod(piece.shape) * dtype.itemsize, firsts * dtype.itemsize, out)

    stored = np.empty((len(pieces), piece.length), "u1")
    if not _read_bytes(source, pieces, piece.length, np.arange(len(pieces)) * piece.length, stored):
        return False
    offset, strides, sound = 0, piece.strides, np.ones(len(pieces), bool)
    if isinstance(piece.encoding, FramedEncoding):
        found = piece.encoding.open_rows(stored, piece.shape, dtype)
        if found is None:
            return False
        offset, strides, sound = found
    items = _stack(stored, offset, piece.length, piece.shape, strides or c_strides(piece.shape), dtype)
    # Every position in `out` is seen as the corner of a piece, so that one assignment places them all.
    corners = _stack(out, 0, dtype.itemsize, piece.shape, c_strides(shape), dtype)
    corners[firsts[sound]] = items if sound.all() else items[sound]
    return sound


def _stack(memory: Array, offset: int, step: int, shape: Shape, strides: Shape, dtype: DType) -> Array:
    """A view of all the arrays of this shape and these strides that start `offset` bytes in, and `step` bytes apart."""
    count = (memory.nbytes - offset - extent(shape, strides) * dtype.itemsize) // step + 1
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray((count, *shape), dtype.bits, memory, offset, (step, *byte_strides))


def _read_bytes(source: Source, pieces: list[Piece], length: int, places: Array, out: Array) -> bool:
    """Copy `length` bytes of each piece to its place in `out`, with one call for each file."""
    offsets = [piece.offset for piece in pieces]
    if max(offsets) > _LARGEST_OFFSET:
        return False
    table = np.empty((len(pieces), 3), "i8")
    table[:, 0], table[:, 1], table[:, 2] = offsets, length, places
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    files = np.array([numbers[piece.file] for piece in pieces])
    table = table[np.lexsort((table[:, 0], files))]
    buffer, first = out.reshape(-1).view("u1").data, 0
    for name, count in zip(numbers, np.bincount(files).tolist(), strict=True):
        source.read_ranges(name, table[first : first + count], buffer)
        first += count
    return True
