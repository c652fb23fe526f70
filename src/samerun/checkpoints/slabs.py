"""Reading tensors whole, one checkpoint's or two side by side, in bounded work units.

A large tensor is cut into slabs. Small ones of one type and shape are stacked, so that a kernel takes many in one call.
Either way the work is given matrices, with a row for each tensor.
"""

import functools
import math
import mmap
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple, TypeVar

from samerun.checkpoints.heads import head_box
from samerun.core import reader
from samerun.core.boxes import Box, Shape, slab_shape, tile_shape
from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError
from samerun.core.pieces import Window
from samerun.core.progress import progress
from samerun.core.reader import Reader
from samerun.core.rows import Rows
from samerun.core.source import Source
from samerun.core.work import bounded, run_units

Result = TypeVar("Result")
_Numbered = tuple[int, tuple[Tensor, ...]]
Chunk = Sequence[Rows]
"""For each side, a matrix of raw items with a row for each tensor. It is overwritten by the next chunk."""

_MOST_STACKED = 4096
_FEWEST_STACKED = 4


class _Buffers(threading.local):
    """One buffer for each side. The page faults of new ones for each slab would take a tenth of the time."""

    buffers: Sequence[memoryview] = (memoryview(b""),)

    def of(self, size: int) -> Sequence[memoryview]:
        if len(self.buffers[0]) < size:
            # Unlike a bytearray, anonymous pages start on a cache line.
            self.buffers = [memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) for _ in range(2)]
        return self.buffers


_buffers = _Buffers()


class Slab(NamedTuple):
    """One box of a tensor, on each side."""

    tensor: int
    grid: Shape
    windows: tuple[Window, ...]
    tops: tuple[Window, ...] = ()
    """In a tensor's first slab, if that is a tile: the box of each side's head, which the tile may not hold."""

    @property
    def indices(self) -> list[int]:
        return [self.tensor]

    @property
    def box(self) -> Box:
        return self.windows[0].box

    @property
    def dtypes(self) -> list[DType]:
        return [window.dtype for window in self.windows]

    def upcoming(self, side: int) -> Iterable[Window]:
        return [self.windows[side]]

    def chunks(self, readers: Sequence[Reader]) -> Iterator[Chunk]:
        """The box's items in C order, a stretch at a time."""
        sides = list(zip(readers, self.windows, strict=True))
        itemsize = max(dtype.itemsize for dtype in self.dtypes)
        size = max(itemsize, *(side.chunk_bytes(window) for side, window in sides))
        buffers, dtypes = iter(_buffers.of(size)), self.dtypes
        streams = [side.chunks(window, size // itemsize, next(buffers)) for side, window in sides]
        for chunk in zip(*streams, strict=True):
            yield [Rows(data, dtype, len(data)) for data, dtype in zip(chunk, dtypes, strict=True)]


class Stack(NamedTuple):
    """Whole small tensors of one shape, and on each side of one type. Their pieces leave no gap and do not overlap."""

    indices: list[int]
    tensors: list[tuple[Tensor, ...]]

    @property
    def grid(self) -> Shape:
        return self.tensors[0][0].grid

    @property
    def box(self) -> Box:
        return Box.whole(self.grid)

    @property
    def dtypes(self) -> list[DType]:
        return [tensor.dtype for tensor in self.tensors[0]]

    def upcoming(self, side: int) -> Iterable[Window]:
        return (sides[side].window() for sides in self.tensors)

    def chunks(self, readers: Sequence[Reader]) -> Iterator[Chunk]:
        """All of them, as one chunk."""
        buffers, chunk = _buffers.of(_nbytes(self)), []
        for side, dtype in enumerate(self.dtypes):
            pieces = [sides[side].pieces for sides in self.tensors]
            chunk.append(readers[side].read_stack(dtype, self.grid, pieces, buffers[side]))
        yield chunk


Part = Slab | Stack
Work = Callable[[Part, Sequence[Reader]], list[Result]]
"""Gives a result for each of the part's tensors. For an executor in other processes, it must be picklable."""


def cut(tensors: Iterable[_Numbered], damage: dict[int, DamageError], *, tiled: bool = False) -> Iterator[list[Part]]:
    """Work units for numbered tensors, each with one or two sides of one shape. A tensor with a gap goes to `damage`.

    Each slab is one run of its tensor in C order, unless `tiled` allows any box, which reads strided data faster.
    """
    for unit in bounded(_weighed(tensors, damage, tiled), reader.UNIT_BYTES):
        yield _stacked(unit)


def run_parts(
    label: str,
    nbytes: int,
    sources: Sequence[Source],
    units: Iterable[list[Part]],
    work: Work[Result],
    damage: dict[int, DamageError],
    executor: Executor | None = None,
) -> Iterator[tuple[Part, list[Result]]]:
    """Each part with its results. A tensor's slabs come in order. A tensor that cannot be read goes to `damage`."""
    run_unit = functools.partial(_run_unit, sources, work)
    threads = max(source.readers for source in sources)
    with progress(label, nbytes) as advance:
        for unit, answers in run_units(run_unit, units, threads=threads, executor=executor):
            parts = unit if len(answers) == len(unit) else _singles(unit)
            for part, answer in zip(parts, answers, strict=True):
                if isinstance(answer, DamageError):
                    damage.setdefault(part.indices[0], answer)
                else:
                    yield part, answer
                advance(_nbytes(part))


def each_part(
    label: str, source: Source, tensors: Sequence[Tensor], work: Work[Result]
) -> Iterator[tuple[int, Result]]:
    """Each result for the tensors of one checkpoint, with its tensor's position. Raises DamageError."""
    damage: dict[int, DamageError] = {}
    nbytes = sum(tensor.nbytes for tensor in tensors)
    units = cut(enumerate(zip(tensors)), damage)
    for part, results in run_parts(label, nbytes, [source], units, work, damage):
        if damage:
            break
        yield from zip(part.indices, results, strict=True)
    if damage:
        raise damage[min(damage)]


def _weighed(
    tensors: Iterable[_Numbered], damage: dict[int, DamageError], tiled: bool
) -> Iterator[tuple[int, _Numbered | Slab]]:
    lightest, largest_small = reader.UNIT_BYTES // _MOST_STACKED, reader.CHUNK_BYTES // _FEWEST_STACKED
    piece_bytes = reader.PIECE_BYTES
    for numbered in tensors:
        index, sides = numbered
        a, b = sides[0], sides[-1]
        nbytes = (a if a.dtype.itemsize >= b.dtype.itemsize else b).nbytes
        if not nbytes:
            continue
        if nbytes <= largest_small and a.is_partitioned() and b.is_partitioned():
            yield max(nbytes, lightest, piece_bytes * len(a.pieces), piece_bytes * len(b.pieces)), numbered
            continue
        try:
            windows = [tensor.window() for tensor in sides]
        except DamageError as error:
            damage[index] = error
            continue
        for slab in _slabs(index, sides, windows, tiled):
            yield reader.weight(slab.windows), slab


def _slabs(index: int, sides: tuple[Tensor, ...], windows: list[Window], tiled: bool) -> Iterator[Slab]:
    grid, itemsize = sides[0].grid, max(tensor.dtype.itemsize for tensor in sides)
    strides = [tensor.pieces[0].strides for tensor in sides]
    tile = slab_shape(grid, reader.UNIT_BYTES // itemsize)
    tops: tuple[Window, ...] = ()
    if tiled and any(strides) and math.prod(grid) * itemsize > reader.LARGEST_CHUNK_BYTES:
        tile = tile_shape(grid, reader.LARGEST_CHUNK_BYTES // itemsize, strides)
        tops = tuple(tensor.window(head_box(grid, tensor.dtype.itemsize)) for tensor in sides)
    for boxes in zip(*[window.tiles(tile) for window in windows], strict=True):
        yield Slab(index, grid, boxes, tops)
        tops = ()


def _stacked(unit: list[_Numbered | Slab]) -> list[Part]:
    parts: list[Part] = []
    kinds: dict[Hashable, list[_Numbered]] = {}
    for member in unit:
        if isinstance(member, Slab):
            parts.append(member)
        else:
            a, b = member[1][0], member[1][-1]
            kinds.setdefault((a.dtype, b.dtype, a.shape), []).append(member)
    for members in kinds.values():
        step = reader.CHUNK_BYTES // max(tensor.nbytes for tensor in members[0][1])
        for first in range(0, len(members), step):
            indices, sides = zip(*members[first : first + step], strict=True)
            parts.append(Stack(list(indices), list(sides)))
    return parts


def _nbytes(part: Part) -> int:
    return len(part.indices) * part.box.volume * max(dtype.itemsize for dtype in part.dtypes)


def _singles(unit: list[Part]) -> list[Part]:
    """The same work, in parts of one tensor each."""
    singles: list[Part] = []
    for part in unit:
        if isinstance(part, Slab):
            singles.append(part)
        else:
            singles += [Stack([index], [sides]) for index, sides in zip(part.indices, part.tensors, strict=True)]
    return singles


def _run_unit(sources: Sequence[Source], work: Work[Result], unit: list[Part]) -> list[list[Result] | DamageError]:
    """An answer for each part; or where there is damage, for each of `_singles(unit)`."""
    try:
        readers = [Reader(source, _upcoming(unit, side)) for side, source in enumerate(sources)]
        return [work(part, readers) for part in unit]
    except DamageError as error:
        singles = _singles(unit)
        if len(singles) == 1:
            return [error]
        return [_run_unit(sources, work, [single])[0] for single in singles]


def _upcoming(unit: list[Part], side: int) -> Iterator[Window]:
    for part in unit:
        yield from part.upcoming(side)
