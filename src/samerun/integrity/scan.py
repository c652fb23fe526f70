"""One pass over a store, in parallel: digests and CRCs of blocks, and any other work on the same bytes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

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

_UNIT_BYTES = 16 << 20
_UNIT_JOBS = 2048


class Block(NamedTuple):
    """A job that hashes the bytes `[start, end)`. Its result is a `Reading`."""

    file: str
    start: int
    end: int
    algorithm: str | None = None
    expected: bytes | None = None
    """The digest that a seal holds."""
    crc_spans: tuple[Span, ...] = ()


class Reading(NamedTuple):
    digest: bytes
    crcs: list[int]
    zeros: Span | None
    """In a block whose digest is not the expected one: its longest run of zeros."""


class Task(NamedTuple):
    """A picklable job whose result is `function(store, *arguments)`. The function reads `[start, end)` itself."""

    file: str
    start: int
    end: int
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


Job = Block | Task


class _Unit(NamedTuple):
    store: Store
    jobs: list[Job]
    nbytes: int


def cut(span: Span) -> Iterator[Span]:
    """Cuts a span into spans of at most `BLOCK_BYTES`."""
    return ((start, min(start + BLOCK_BYTES, span[1])) for start in range(*span, BLOCK_BYTES))


def scan(store: Store, jobs: Iterable[Job], *, total: int, executor: Executor | None) -> Iterator[tuple[Job, Any]]:
    """Each job, in order, with its result or the SamerunError that it raised.

    Give a file's jobs in the order of their starts: those that overlap then share one fetch. `total` counts bytes.
    """
    with progress("checking", total) as advance:
        for unit, results in run_units(_run, _units(store, jobs), threads=store.readers, executor=executor):
            yield from zip(unit.jobs, results, strict=True)
            advance(unit.nbytes)


def _units(store: Store, jobs: Iterable[Job]) -> Iterator[_Unit]:
    gathered: list[Job] = []
    nbytes, file, reach = 0, None, 0
    for job in jobs:
        if job.end - job.start > _UNIT_BYTES:
            yield _Unit(store, [job], job.end - job.start)
            continue
        if job.file != file:
            file, reach = job.file, 0
        room = 1 if job.start >= reach else 3  # overlapping jobs stay together, within reason
        if nbytes >= room * _UNIT_BYTES or len(gathered) >= room * _UNIT_JOBS:
            yield _Unit(store, gathered, nbytes)
            gathered, nbytes = [], 0
        gathered.append(job)
        nbytes += max(job.end - max(job.start, reach), 0)
        reach = max(reach, job.end)
    if gathered:
        yield _Unit(store, gathered, nbytes)


def _run(unit: _Unit) -> list[Any]:
    small = (job for job in unit.jobs if job.end - job.start <= _UNIT_BYTES)
    store = unit.store.preload(Range(job.file, job.start, job.end - job.start) for job in small)
    block_sizes = [job.end - job.start for job in unit.jobs if isinstance(job, Block)]
    buffer = memoryview(bytearray(max(block_sizes, default=0)))
    results: list[Any] = []
    for job in unit.jobs:
        try:
            if isinstance(job, Block):
                data = buffer[: job.end - job.start]
                store.read_into(job.file, job.start, data)
                results.append(_reading(job, data, unit.store))
            else:
                results.append(job.function(store, *job.arguments))
        except SamerunError as error:
            results.append(error.with_traceback(None))
    return results


def _reading(block: Block, data: memoryview, store: Store) -> Reading:
    """`store` is for reading again, so it must not be a preloaded one."""
    crcs = [zlib_ng.crc32(data[start - block.start : end - block.start]) for start, end in block.crc_spans]
    if block.algorithm is None:
        return Reading(b"", crcs, None)
    digest = digest_of(block.algorithm, data)
    if block.expected in (None, digest):
        return Reading(digest, crcs, None)
    # People delete what we call damaged, so a read that went wrong once must not look like it.
    again = store.read(block.file, block.start, len(data))
    if digest_of(block.algorithm, again) != digest:
        raise ReadError(f"two reads at byte {block.start:,} gave different bytes", file=store.describe(block.file))
    was_zeros = digest_of(block.algorithm, bytes(len(data))) == block.expected
    return Reading(digest, crcs, None if was_zeros else longest_zeros(again, block.start))
