"""One pass over a store, in parallel: digests and CRCs of blocks, and any other work on the same bytes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import msgspec
from zlib_ng import zlib_ng

from samerun.core.errors import ReadError, SamerunError
from samerun.core.progress import progress
from samerun.core.source import Range
from samerun.core.work import run_units
from samerun.integrity.zeros import longest_zeros
from samerun.seals.digests import digest_of
from samerun.seals.labels import Span
from samerun.seals.manifest import BLOCK_BYTES
from samerun.storage import Store
from samerun.storage.preloaded import Preloaded

_UNIT_BYTES = 16 << 20
_UNIT_JOBS = 4096
_SMALL_JOB_BYTES = 64 << 10


class BlockJob(msgspec.Struct, frozen=True, gc=False):
    """A job that hashes the bytes `[start, end)`. Its result is a `BlockResult`."""

    file: str
    start: int
    end: int
    algorithm: str | None = None
    expected: bytes | None = None
    """The digest that a seal holds."""
    crc_spans: tuple[Span, ...] = ()


class BlockResult(msgspec.Struct, frozen=True, gc=False):
    digest: bytes
    crcs: list[int]
    zeros: Span | None
    """In a block whose digest is not the expected one: its longest run of zeros."""


class FunctionJob(msgspec.Struct, frozen=True):
    """A picklable job whose result is `function(store, *arguments)`. The function reads `[start, end)` itself."""

    file: str
    start: int
    end: int
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


ScanJob = BlockJob | FunctionJob


class _Unit(NamedTuple):
    store: Store
    jobs: list[ScanJob]
    nbytes: int


def cut(span: Span) -> Iterable[Span]:
    """Cuts a span into spans of at most `BLOCK_BYTES`."""
    if 0 < span[1] - span[0] <= BLOCK_BYTES:
        return (span,)
    return ((start, min(start + BLOCK_BYTES, span[1])) for start in range(*span, BLOCK_BYTES))


def scan(
    store: Store, jobs: Iterable[ScanJob], *, total: int, executor: Executor | None
) -> Iterator[tuple[ScanJob, Any]]:
    """Each job, in order, with its result or the SamerunError that it raised.

    Give a file's jobs in the order of their starts: those that overlap then share one fetch. `total` counts bytes.
    """
    with progress("checking", total) as advance:
        for unit, results in run_units(_run, _units(store, jobs), threads=store.readers, executor=executor):
            yield from zip(unit.jobs, results, strict=True)
            advance(unit.nbytes)


def _units(store: Store, jobs: Iterable[ScanJob]) -> Iterator[_Unit]:
    gathered: list[ScanJob] = []
    nbytes, file, reach = 0, None, 0
    for job in jobs:
        if job.end - job.start > _UNIT_BYTES:
            yield _Unit(store, [job], job.end - job.start)
            continue
        if job.file != file:
            file, reach = job.file, 0
        slack = 1 if job.start >= reach else 3  # a unit may grow to keep overlapping jobs together
        if nbytes >= slack * _UNIT_BYTES or len(gathered) >= slack * _UNIT_JOBS:
            yield _Unit(store, gathered, nbytes)
            gathered, nbytes = [], 0
        gathered.append(job)
        if job.end > reach:
            nbytes += job.end - (job.start if job.start > reach else reach)
            reach = job.end
    if gathered:
        yield _Unit(store, gathered, nbytes)


def _run(unit: _Unit) -> list[Any]:
    stretches = list(_stretches(unit.jobs))
    store = unit.store.preload(span for span, _ in stretches if span.length <= _UNIT_BYTES)
    buffer = memoryview(bytearray(min(max(span.length for span, _ in stretches), BLOCK_BYTES)))
    results: list[Any] = []
    for span, jobs in stretches:
        if len(jobs) > 1 and _try_read(store, span, buffer):
            results += _run_on_buffer(unit.store, span, jobs, buffer[: span.length])
        else:
            results += [_run_alone(job, store, buffer, unit.store) for job in jobs]
    return results


def _stretches(jobs: list[ScanJob]) -> Iterator[tuple[Range, list[ScanJob]]]:
    """The jobs in order, with small neighbours together in ranges of at most `BLOCK_BYTES`, which take one read."""
    members: list[ScanJob] = []
    file, start, end = "", 0, 0
    for job in jobs:
        is_neighbour = job.file == file and start <= job.start <= end and job.end - start <= BLOCK_BYTES
        if members and not (is_neighbour and job.end - job.start <= _SMALL_JOB_BYTES):
            yield Range(file, start, end - start), members
            members = []
        if not members:
            file, start, end = job.file, job.start, job.end
        members.append(job)
        if job.end > end:
            end = job.end
    yield Range(file, start, end - start), members


def _try_read(store: Store, span: Range, buffer: memoryview) -> bool:
    """Read the span into the buffer. After a failure each job reads for itself, so that only those it hits fail."""
    if span.length > len(buffer):
        return False
    try:
        store.read_into(span.file, span.offset, buffer[: span.length])
    except SamerunError:
        return False
    return True


def _run_on_buffer(store: Store, span: Range, jobs: list[ScanJob], data: memoryview) -> list[Any]:
    held, first = Preloaded(store, {span: data}), span.offset
    results: list[Any] = []
    for job in jobs:
        try:
            if isinstance(job, BlockJob):
                results.append(_hash_block(job, data[job.start - first : job.end - first], store))
            else:
                results.append(job.function(held, *job.arguments))
        except SamerunError as error:
            results.append(error.with_traceback(None))
    return results


def _run_alone(job: ScanJob, store: Store, buffer: memoryview, fresh: Store) -> Any:
    try:
        if isinstance(job, FunctionJob):
            return job.function(store, *job.arguments)
        data = buffer[: job.end - job.start]
        store.read_into(job.file, job.start, data)
        return _hash_block(job, data, fresh)
    except SamerunError as error:
        return error.with_traceback(None)


def _hash_block(block: BlockJob, data: memoryview, store: Store) -> BlockResult:
    """`store` is for reading again, so it must not be a preloaded one."""
    crcs = []
    for start, end in block.crc_spans:
        crcs.append(zlib_ng.crc32(data[start - block.start : end - block.start]))
    if block.algorithm is None:
        return BlockResult(b"", crcs, None)
    digest = digest_of(block.algorithm, data)
    if block.expected in (None, digest):
        return BlockResult(digest, crcs, None)
    # People delete what we call damaged, so a read that went wrong once must not look like it.
    again = store.read(block.file, block.start, len(data))
    if digest_of(block.algorithm, again) != digest:
        raise ReadError(f"two reads at byte {block.start:,} gave different bytes", file=store.describe(block.file))
    was_zeros = digest_of(block.algorithm, bytes(len(data))) == block.expected
    return BlockResult(digest, crcs, None if was_zeros else longest_zeros(again, block.start))
