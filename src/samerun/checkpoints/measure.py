"""Reading pairs of tensors of one shape: whether they differ, and by how much."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor

import msgspec

from samerun.checkpoints.evidence import Evidence, examine
from samerun.checkpoints.explain import explain
from samerun.checkpoints.figures import Figures, figures_of
from samerun.checkpoints.heads import Head, Heads, heads_of
from samerun.checkpoints.options import Options
from samerun.checkpoints.pair import Explanation, Sources, TensorPair, comparer_for
from samerun.checkpoints.slabs import Chunk, Part, Slab, Stack, cut, run_parts
from samerun.core.boxes import Shape
from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError
from samerun.core.reader import Reader
from samerun.core.rows import Rows
from samerun.kernels.compare import Comparer

Pairs = Sequence[tuple[Tensor, Tensor]]


class Measurement(msgspec.Struct, frozen=True, gc=False):
    heads: Heads = (None, None)
    figures: Figures | None = None
    """None if both sides hold the same bits."""
    explanation: Explanation | None = None
    """A small tensor that differs is explained while it is in memory."""
    evidence: Evidence | None = None
    """A large one keeps what is needed to explain it later."""
    damage: DamageError | None = None


UNMEASURED = Measurement()
"""For tensors that are empty, or cannot be set side by side."""


def measure(sources: Sources, pairs: Pairs, options: Options, executor: Executor | None) -> list[Measurement]:
    """Equal bytes are only compared. The norms of a tensor that differs need its equal slabs too: a second pass."""
    found = [UNMEASURED] * len(pairs)
    slabs: dict[int, dict[Shape, Evidence | None]] = {}
    damage: dict[int, DamageError] = {}

    def run(label: str, nbytes: int, units: Iterable[list[Part]], *, skip_equal: bool) -> None:
        work = functools.partial(_measure_part, sources, options, skip_equal)
        for part, results in run_parts(label, nbytes, sources, units, work, damage, executor):
            if isinstance(part, Stack):
                for index, measurement in zip(part.indices, results, strict=True):
                    found[index] = measurement
                continue
            if part.tensor not in slabs:
                found[part.tensor], slabs[part.tensor] = results[0], {}
            slabs[part.tensor][part.box.start] = results[0].evidence

    run("comparing", _nbytes(pairs), cut(enumerate(pairs), damage, tiled=True), skip_equal=True)
    partly_equal = [(index, pairs[index]) for index, each in slabs.items() if _is_partly_equal(each.values())]
    rest = list(_without_evidence(cut(partly_equal, damage, tiled=True), slabs))
    if rest:
        run("measuring", sum(map(_slab_bytes, rest)), map(list, rest), skip_equal=False)

    for index, each in slabs.items():
        known = [evidence for evidence in each.values() if evidence]
        if known:
            evidence = functools.reduce(lambda x, y: x.then(y, options.norm), known)
            kept = evidence if evidence.differences.mismatched else None
            found[index] = Measurement(found[index].heads, figures_of(evidence), evidence=kept)
    for index, error in damage.items():
        found[index] = Measurement(found[index].heads, damage=error)
    return found


def identical(sources: Sources, pairs: Pairs, executor: Executor | None) -> list[bool]:
    """For pairs of one type and shape: whether both can be read, and hold the same bits."""
    same = [True] * len(pairs)
    damage: dict[int, DamageError] = {}
    units = cut(enumerate(pairs), damage, tiled=True)
    for part, results in run_parts("comparing", _nbytes(pairs), sources, units, _identical_rows, damage, executor):
        for index, result in zip(part.indices, results, strict=True):
            same[index] &= result
    return [result and index not in damage for index, result in enumerate(same)]


def _nbytes(pairs: Pairs) -> int:
    return sum([(a if a.dtype.itemsize >= b.dtype.itemsize else b).nbytes for a, b in pairs])


def _slab_bytes(slabs: list[Slab]) -> int:
    total = 0
    for slab in slabs:
        total += max(window.nbytes for window in slab.windows)
    return total


def _is_partly_equal(slabs: Collection[Evidence | None]) -> bool:
    """True if some of a tensor's slabs differ, and others were skipped as equal."""
    return None in slabs and any(evidence and evidence.differences.mismatched for evidence in slabs)


def _without_evidence(
    units: Iterable[list[Part]], known: dict[int, dict[Shape, Evidence | None]]
) -> Iterator[list[Slab]]:
    for unit in units:
        slabs = [part for part in unit if isinstance(part, Slab)]
        left = [slab for slab in slabs if known[slab.tensor].get(slab.box.start) is None]
        if left:
            yield left


def _identical_rows(part: Part, readers: Sequence[Reader]) -> list[bool]:
    comparer, same = comparer_for(*part.dtypes), []
    for a, b in part.chunks(readers):
        same = comparer.identical_by_row(a, b)
        if not all(same):  # Only a slab, which is one row, has further chunks.
            break
    return same


def _measure_part(
    sources: Sources, options: Options, skip_equal: bool, part: Part, readers: Sequence[Reader]
) -> list[Measurement]:
    dtype_a, dtype_b = part.dtypes
    comparer = comparer_for(dtype_a, dtype_b, options.rtol, options.atol)
    if isinstance(part, Stack):
        return _measure_stack(part, readers, comparer, sources, options)
    return [_measure_slab(part, readers, comparer, options.norm, skip_equal)]


def _measure_stack(
    stack: Stack, readers: Sequence[Reader], comparer: Comparer, sources: Sources, options: Options
) -> list[Measurement]:
    [(a, b)] = stack.chunks(readers)
    same = comparer.identical_by_row(a, b)
    heads_a = heads_of(a, stack.grid)
    heads_b = heads_a if all(same) else heads_of(b, stack.grid)
    found = list(map(Measurement, zip(heads_a, heads_b, strict=True)))
    rows = [row for row, is_same in enumerate(same) if not is_same]
    if not rows:
        return found
    unequal = (a, b) if len(rows) == len(same) else (a.select(rows), b.select(rows))
    for row, evidence in zip(rows, examine(*unequal, comparer, options.norm), strict=True):
        heads, explanation = found[row].heads, None
        if evidence.differences.mismatched:
            held = a.row(row), b.row(row)
            explanation = explain(TensorPair(sources, stack.tensors[row], options, comparer, held), evidence, heads)
        found[row] = Measurement(heads, figures_of(evidence), explanation)
    return found


def _measure_slab(
    slab: Slab, readers: Sequence[Reader], comparer: Comparer, order: float | None, skip_equal: bool
) -> Measurement:
    chunks = slab.chunks(readers)
    a, b = first = next(chunks)
    heads = UNMEASURED.heads
    if not any(slab.box.start):
        heads = _head(slab, 0, readers[0], a), _head(slab, 1, readers[1], b)
    if not (skip_equal and comparer.identical_by_row(a, b)[0]):
        return Measurement(heads, evidence=_examine_slab(slab, itertools.chain([first], chunks), comparer, order))
    if all(comparer.identical_by_row(a, b)[0] for a, b in chunks):
        return Measurement(heads)
    return Measurement(heads, evidence=_examine_slab(slab, slab.chunks(readers), comparer, order))


def _head(slab: Slab, side: int, reader: Reader, first_chunk: Rows) -> Head:
    if slab.tops:
        first_chunk = Rows.of(first_chunk.dtype, reader.read(slab.tops[side]))
    return heads_of(first_chunk, slab.grid)[0]


def _examine_slab(slab: Slab, chunks: Iterator[Chunk], comparer: Comparer, order: float | None) -> Evidence:
    a, b = next(chunks)
    [total], position = examine(a, b, comparer, order), a.columns
    for a, b in chunks:
        [evidence] = examine(a, b, comparer, order, earlier=total)
        total = total.then(evidence.moved(position.__add__), order)
        position += a.columns
    return total.moved(functools.partial(slab.box.flat_position, slab.grid))
