"""Reading any box of any tensor, whatever its pieces, in bounded memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from samerun.core.batches import read_pieces, read_runs
from samerun.core.boxes import Box, Shape, c_strides, intersect, slab_shape
from samerun.core.dtypes import DType, real_part
from samerun.core.errors import DamageError
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array
from samerun.core.pieces import Piece, Window
from samerun.core.rows import Rows
from samerun.core.source import Range, Source
from samerun.core.work import bounded

UNIT_BYTES = 16 << 20
"""How much of one checkpoint a work unit reads."""
CHUNK_BYTES = 2 << 20  # smaller ones stay in cache, but lose more than that to threads handing over the GIL
LARGEST_CHUNK_BYTES = 4 << 20
PIECE_BYTES = 2 << 10  # DCP stores about this much for even the smallest piece
_DENSE_SPAN = 1.1
_END_BYTES = 2 << 10
_MOST_OPENED = 4096  # one slab of a tensor can have 250,000 tiny pieces
_MOST_REMEMBERED = 1 << 14
_MOST_PARTS = 1024
_MANY_PIECES = 8

_unwrapped: dict[tuple[str, Piece], Piece] = {}

_Part = TypeVar("_Part")


class _Read(Protocol):
    """A tensor or a window."""

    @property
    def nbytes(self) -> int: ...
    @property
    def pieces(self) -> Sequence[Piece]: ...


def weight(reads: Iterable[_Read]) -> int:
    """How much of a work unit it takes to read these, each from its own checkpoint."""
    return max([UNIT_BYTES // _MOST_PARTS, *(max(read.nbytes, len(read.pieces) * PIECE_BYTES) for read in reads)])


def units(parts: Iterable[_Part], reads: Callable[[_Part], Iterable[_Read]]) -> Iterator[list[_Part]]:
    """Consecutive parts, gathered into work units that read at most UNIT_BYTES of each checkpoint.

    `reads` gives what a part reads of each. A larger part is a unit of its own.
    """
    return bounded(((weight(reads(part)), part) for part in parts), UNIT_BYTES)


class Reader:
    """Serves one thread for one work unit. Arrays hold raw items, as `dtype.bits`."""

    def __init__(self, source: Source, upcoming: Iterable[Window] = ()) -> None:
        self._source = source
        self._opened: dict[Piece, tuple[Source, Piece]] = {}
        if source.remote:
            self._source = source.preload(self._ranges(upcoming))

    def read(self, window: Window, out: Array | None = None) -> Array:
        """The window's items, in its shape. `out` is a flat array to use in place of a new one."""
        box = window.box
        out = (np.empty(box.volume, window.dtype.bits) if out is None else out[: box.volume]).reshape(box.shape)
        filled = np.zeros(box.shape, bool) if window.replicated else None
        pieces = window.pieces
        if len(pieces) >= _MANY_PIECES and not window.replicated:
            left = read_pieces(self._source, window.dtype, box, pieces, np.zeros(len(pieces), "i8"), out[None])
            pieces = [pieces[position] for position in left]
        for piece in pieces:
            part = intersect(piece, box)
            if part is None:
                continue
            index: tuple[Any, ...] = (*part.slices(box.start), ...)
            if filled is None:
                self._fill(out[index], piece, part, window.dtype)
                continue
            copy = np.empty(part.shape, out.dtype)
            self._fill(copy, piece, part, window.dtype)
            if (filled[index] & (copy != out[index])).any():
                raise self._disagreement(window, piece, part)
            out[index], filled[index] = copy, True
        return out

    def read_stack(self, dtype: DType, grid: Shape, tensors: list[Sequence[Piece]], room: memoryview) -> Rows:
        """A row in `room` for each of these tensors of one type and shape.

        Each is given by its pieces, which leave no gap and do not overlap.
        """
        box = Box.whole(grid)
        row_bytes = box.volume * dtype.itemsize
        stack = Rows(room[: len(tensors) * row_bytes], dtype, row_bytes)
        if read_runs(self._source, tensors, stack):
            return stack
        out = stack.array().reshape(len(tensors), *grid)
        pieces = list(itertools.chain.from_iterable(tensors))
        rows = np.arange(len(tensors)).repeat(list(map(len, tensors)))
        for position in read_pieces(self._source, dtype, box, pieces, rows, out):
            piece = pieces[position]
            if all(piece.shape):
                part = Box(piece.start, piece.shape)
                index: tuple[Any, ...] = (rows[position], *part.slices(box.start), ...)
                self._fill(out[index], piece, part, dtype)
        return stack

    def chunks(self, window: Window, items: int | None = None, room: memoryview | None = None) -> Iterator[memoryview]:
        """The bytes of the window's slabs of at most `items` items. Each is overwritten by the next.

        `room` is memory to read into, in place of new.
        """
        box, dtype = window.box, window.dtype
        if not box.volume:
            return
        items = items or max(self.chunk_bytes(window) // dtype.itemsize, 1)
        nbytes = min(items, box.volume) * dtype.itemsize
        buffer = memoryview(bytearray(nbytes)) if room is None else room[:nbytes]
        run = self._single_run(window)
        if run is None:
            for slab in window.slabs(items):
                self.read(slab, np.frombuffer(buffer, dtype.bits))
                yield buffer[: slab.nbytes]
            return
        source, (file, offset, _) = run
        for count in _slab_volumes(box, items):
            chunk = buffer[: count * dtype.itemsize]
            source.read_into(file, offset, chunk)
            offset += len(chunk)
            yield chunk

    def chunk_bytes(self, window: Window) -> int:
        """The chunk size that reads this window fastest: larger where a chunk takes many small reads."""
        if window.nbytes <= CHUNK_BYTES:
            return CHUNK_BYTES
        if len(window.pieces) >= _MANY_PIECES:
            return LARGEST_CHUNK_BYTES
        pieces = [self._open(piece, window.dtype)[1] for piece in window.pieces if all(piece.shape)]
        if not all(piece.is_contiguous(Box(piece.start, piece.shape)) for piece in pieces):
            return LARGEST_CHUNK_BYTES
        across = math.prod(window.box.shape[1:]) // min(math.prod(piece.shape[1:]) for piece in pieces)
        return min(CHUNK_BYTES * max(across, min(len(pieces), 2)), LARGEST_CHUNK_BYTES)

    def _single_run(self, window: Window) -> tuple[Source, Range] | None:
        if len(window.pieces) != 1:
            return None
        source, piece = self._open(window.pieces[0], window.dtype)
        if piece.transforms:
            return None
        if piece.strides is None and piece.shape == window.box.shape:
            return source, Range(piece.file, piece.offset, piece.length)
        if not piece.is_contiguous(window.box):
            return None
        return source, piece.span(window.box, window.dtype.itemsize)

    def _open(self, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        if piece.encoding is None:
            return self._source, piece
        plain = _unwrapped.get((self._source.token, piece))
        if plain:
            return self._source, plain
        if piece not in self._opened:
            source, plain = piece.encoding.open(self._source, piece, dtype)
            if source is self._source:
                if len(_unwrapped) >= _MOST_REMEMBERED:
                    _unwrapped.clear()
                _unwrapped[source.token, piece] = plain
                return source, plain
            if len(self._opened) >= _MOST_OPENED:
                self._opened.clear()
            self._opened[piece] = source, plain
        return self._opened[piece]

    def _ranges(self, windows: Iterable[Window]) -> Iterator[Range]:
        cut = []
        for window in windows:
            for piece in window.pieces:
                part = intersect(piece, window.box)
                if part is None:
                    continue
                if part.shape == piece.shape and piece.length <= 2 * UNIT_BYTES:
                    yield Range(piece.file, piece.offset, piece.length)
                else:
                    cut.append((piece, part, window.dtype))
        # An encoding's headers lie at a piece's ends. Fetched one by one, each would cost a round trip.
        closed = [piece for piece, _, _ in cut if piece.encoding and (self._source.token, piece) not in _unwrapped]
        self._source = self._source.preload(_ends(closed))
        for piece, part, dtype in cut:
            source, plain = self._open(piece, dtype)
            span = plain.span(part, dtype.itemsize)
            # A span that is mostly other items is left to `read_strided`, which fetches its piece only once.
            is_dense = span.length <= part.volume * dtype.itemsize * _DENSE_SPAN
            if source is self._source and is_dense and span.length <= 2 * UNIT_BYTES:
                yield span

    def _fill(self, out: Array, piece: Piece, box: Box, dtype: DType) -> None:
        source, piece = self._open(piece, dtype)
        _gather(out, source, piece, box)
        for transform in piece.transforms:
            out[...] = _transformed(out.flatten(), transform, dtype).reshape(out.shape)

    def _disagreement(self, window: Window, piece: Piece, part: Box) -> DamageError:
        others = sorted({other.file for other in window.pieces if other is not piece and intersect(other, part)})
        return DamageError(
            f"replicas disagree: its copy of {window.key}{part} differs from the one in {', '.join(others)}",
            file=self._source.describe(piece.file),
        )


def _ends(pieces: list[Piece]) -> Iterator[Range]:
    for piece in pieces:
        length = min(piece.length, _END_BYTES)
        yield Range(piece.file, piece.offset, length)
        yield Range(piece.file, piece.offset + piece.length - length, length)


def _slab_volumes(box: Box, items: int) -> list[int]:
    if box.volume <= items:
        return [box.volume]
    tile = slab_shape(box.shape, items)
    axis = max(i for i, size in enumerate(box.shape) if tile[i] < size)
    whole, rest = divmod(math.prod(box.shape[axis:]), math.prod(tile))
    volumes = [math.prod(tile)] * whole
    if rest:
        volumes.append(rest)
    return volumes * math.prod(box.shape[:axis])


def _gather(out: Array, source: Source, piece: Piece, box: Box) -> None:
    if box.shape == piece.shape and piece.strides is None and out.flags.c_contiguous:
        source.read_into(piece.file, piece.offset, out.reshape(-1).view("u1").data)
        return
    file, offset, _ = piece.span(box, out.itemsize)
    if out.flags.c_contiguous and piece.is_contiguous(box):
        source.read_into(file, offset, out.reshape(-1).view("u1").data)
        return
    strides = tuple([stride * out.itemsize for stride in piece.strides or c_strides(piece.shape)])
    source.read_strided(Range(file, piece.offset, piece.length), offset, strides, out)


def _transformed(items: Array, transform: str, dtype: DType) -> Array:
    real = real_part(dtype)
    parts = items.view(real.bits)
    if transform == "byteswap":
        parts.byteswap(inplace=True)
    elif transform == "neg" and real.kind == "int":
        np.negative(parts, out=parts)
    elif transform == "neg" or dtype.kind == "complex":
        signs = parts[1::2] if transform == "conj" else parts
        signs ^= parts.dtype.type(1 << (8 * real.itemsize - 1))
    return items
