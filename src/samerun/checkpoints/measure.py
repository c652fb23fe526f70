"""Reading pairs of tensors of one shape, in bounded work units."""

import functools
import itertools
import math
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samerun.checkpoints.evidence import Evidence, examine
from samerun.checkpoints.options import Options
from samerun.checkpoints.pair import comparer_for
from samerun.core.boxes import Box, slab_shape
from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError
from samerun.core.numbers import Array
from samerun.core.pieces import Window
from samerun.core.progress import progress
from samerun.core.reader import UNIT_BYTES, Reader, units
from samerun.core.source import Source
from samerun.core.work import run_units

Sources = tuple[Source, Source]
Head = int | None
"""A checksum of a tensor's first items, which finds its copies under other keys. None if those are all one value."""

_HEAD_BYTES = 32 << 10


@dataclass(slots=True)
class Measurement:
    heads: tuple[Head, Head] = (None, None)
    damage: DamageError | None = None
    slabs: dict[int, Evidence] = field(default_factory=dict)
    """By position. Slabs that hold the same bits are left out, unless the tensors differ."""

    @property
    def differs(self) -> bool:
        return any(evidence.differences.mismatched for evidence in self.slabs.values())

    def evidence(self, order: float | None) -> Evidence:
        return functools.reduce(lambda x, y: x.then(y, order), (self.slabs[start] for start in sorted(self.slabs)))


class _Slab(NamedTuple):
    pair: int
    position: int
    head_items: tuple[int, int]
    a: Window
    b: Window

    @property
    def nbytes(self) -> int:
        return self.a.box.volume * max(self.a.dtype.itemsize, self.b.dtype.itemsize)


class _Kept(threading.local):
    """One buffer for each side. The page faults of new ones for each slab would take a tenth of the time."""

    buffers: Array = np.empty((2, 0), "u1")


_kept = _Kept()
_Result = tuple[tuple[Head, Head], Evidence | None] | DamageError


def measure(
    sources: Sources, pairs: Sequence[tuple[Tensor, Tensor]], options: Options, executor: Executor | None
) -> list[Measurement]:
    """Equal bytes are only compared. The norms of a tensor that differs need its equal slabs too: a second pass."""
    found = [Measurement() for _ in pairs]

    def run(label: str, total: int, slabs: Iterable[_Slab], *, skip_equal: bool) -> None:
        work = functools.partial(_measure_unit, sources, options, skip_equal)
        threads = max(source.readers for source in sources)
        with progress(label, total) as advance:
            batches = units(slabs, lambda slab: (slab.a, slab.b))
            for unit, results in run_units(work, batches, threads=threads, executor=executor):
                for slab, result in zip(unit, results, strict=True):
                    _record(found[slab.pair], slab, result)
                advance(sum(slab.nbytes for slab in unit))

    total = sum(max(a.nbytes, b.nbytes) for a, b in pairs)
    run("comparing", total, _slabs(pairs, range(len(pairs)), found), skip_equal=True)
    several = [i for i, (a, b) in enumerate(pairs) if max(a.nbytes, b.nbytes) > UNIT_BYTES and found[i].differs]
    if rest := [slab for slab in _slabs(pairs, several, found) if slab.position not in found[slab.pair].slabs]:
        run("measuring", sum(slab.nbytes for slab in rest), rest, skip_equal=False)
    return found


def head_box(tensor: Tensor) -> Box:
    return Box.whole(slab_shape(tensor.grid, _HEAD_BYTES // tensor.dtype.itemsize))


def head(items: Array) -> Head:
    data = items.tobytes()
    return None if data[items.itemsize :] == data[: -items.itemsize] else zlib.crc32(data)


def _record(measurement: Measurement, slab: _Slab, result: _Result) -> None:
    if isinstance(result, DamageError):
        measurement.damage = measurement.damage or result
        return
    if slab.position == 0:
        measurement.heads = result[0]
    if result[1]:
        measurement.slabs[slab.position] = result[1]


def _slabs(pairs: Sequence[tuple[Tensor, Tensor]], wanted: Iterable[int], found: list[Measurement]) -> Iterator[_Slab]:
    for index in wanted:
        a, b = pairs[index]
        if not a.nbytes:
            continue
        try:
            window_a, window_b = a.window(), b.window()
        except DamageError as error:
            found[index].damage = error
            continue
        items, position = UNIT_BYTES // max(a.dtype.itemsize, b.dtype.itemsize), 0
        head_items = (head_box(a).volume, head_box(b).volume) if a.nbytes + b.nbytes > _HEAD_BYTES else (items, items)
        for slab_a, slab_b in zip(window_a.slabs(items), window_b.slabs(items), strict=True):
            yield _Slab(index, position, head_items, slab_a, slab_b)
            position += math.prod(slab_a.box.shape)


def _measure_unit(sources: Sources, options: Options, skip_equal: bool, unit: list[_Slab]) -> list[_Result]:
    try:
        readers = Reader(sources[0], (slab.a for slab in unit)), Reader(sources[1], (slab.b for slab in unit))
        return [_measure_slab(readers, slab, options, skip_equal) for slab in unit]
    except DamageError as error:
        if len(unit) == 1:
            return [error]
        return [_measure_unit(sources, options, skip_equal, [slab])[0] for slab in unit]


def _measure_slab(readers: tuple[Reader, Reader], slab: _Slab, options: Options, skip_equal: bool) -> _Result:
    comparer = comparer_for(slab.a.dtype, slab.b.dtype, options.rtol, options.atol)
    chunks = _chunks(readers, slab)
    a, b = next(chunks)
    heads = head(a[: slab.head_items[0]]), head(b[: slab.head_items[1]])
    if not (skip_equal and comparer.identical(a, b)):
        return heads, examine(itertools.chain([(a, b)], chunks), slab.position, comparer, options.norm)
    if all(itertools.starmap(comparer.identical, chunks)):
        return heads, None
    return heads, examine(_chunks(readers, slab), slab.position, comparer, options.norm)


def _chunks(readers: tuple[Reader, Reader], slab: _Slab) -> Iterator[tuple[Array, Array]]:
    itemsize = max(slab.a.dtype.itemsize, slab.b.dtype.itemsize)
    size = max(readers[0].chunk_bytes(slab.a), readers[1].chunk_bytes(slab.b), itemsize)
    items = size // itemsize
    if _kept.buffers.shape[1] < size:
        _kept.buffers = np.empty((2, size), "u1")
    a, b = _kept.buffers
    return zip(readers[0].chunks(slab.a, items, a), readers[1].chunks(slab.b, items, b), strict=True)
