"""A format's own checksums, as jobs for a scan. Large entries are cut into blocks, whose CRCs are then combined."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain
from typing import Any

from zlib_ng import zlib_ng

from samerun.core.checkpoint import Guard
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError, SamerunError
from samerun.core.pieces import Piece
from samerun.core.source import Range
from samerun.core.work import run_units
from samerun.formats.guards import Checked, check_guard, entry_guards, stored_crc
from samerun.integrity.damage import Damage, from_error
from samerun.integrity.scan import BlockJob, BlockResult, FunctionJob, ScanJob, cut, scan
from samerun.integrity.scan_result import ScanResult
from samerun.integrity.selection import Selection
from samerun.integrity.structure import Structure
from samerun.integrity.zeros import longer, longest_zeros
from samerun.seals.labels import Span, Spans
from samerun.storage import Store

_SMALL_BYTES = 2 << 20
_ZIP_ENDS_BYTES = 4 << 10
_MOST_READ_AGAIN_BYTES = 256 << 20


@dataclass
class _EntryCrc:
    """A stored zip entry, and the CRC-32 of as much of it as has been read."""

    name: str
    start: int
    end: int
    expected: int
    crc: int = 0
    done: int = 0


class Checksums:
    def __init__(
        self,
        structure: Structure,
        names: list[str],
        selection: Selection | None,
        scan_result: ScanResult,
        executor: Executor | None,
    ) -> None:
        """Collects the checksums that cover a selected byte of the files in `names`."""
        self._structure = structure
        self._selection = selection
        self._scan_result = scan_result
        self._executor = executor
        self._store = scan_result.store
        self._names = [name for name in names if name in structure.files]
        self._whole: dict[str, list[Guard]] = {name: [] for name in self._names}
        self._sums: dict[str, list[_EntryCrc]] = {name: [] for name in self._names}
        self._vouched: dict[str, list[Span]] = {name: [] for name in self._names}
        self._read_again = 0
        self._sort_guards()

    def check(self) -> None:
        """Read just what the checksums cover."""
        jobs = chain.from_iterable(self.jobs(name, self._blocks_of_sums(name)) for name in self._names)
        total = 0
        for name in self._names:
            total += sum(guard.length for guard in self._whole[name])
            total += sum(entry.end - entry.start for entry in self._sums[name])
        for job, result in scan(self._store, jobs, total=total, executor=self._executor):
            self.note(job, result)

    def jobs(self, name: str, blocks: Iterable[BlockJob]) -> Iterable[ScanJob]:
        """A file's `blocks`, which cover at least its large entries, together with the work on its checksums."""
        if name not in self._sums:
            return blocks
        tasks = []
        for guard in self._whole[name]:
            tasks.append(FunctionJob(name, guard.offset, guard.offset + guard.length, check_guard, (guard,)))
        tasks += self._decoding_jobs(name)
        tasks.sort(key=_start)
        if self._sums[name]:
            blocks = map(self._with_crc_spans, blocks)
        return heapq.merge(tasks, blocks, key=_start) if tasks else blocks

    def note(self, job: ScanJob, result: Any) -> None:
        """Take the result of each of `jobs`, in order."""
        if isinstance(result, BlockResult) and isinstance(job, BlockJob):
            for position, crc in enumerate(result.crcs):
                self._extend(job.file, job.crc_spans[position], crc)
        elif isinstance(result, DamageError):
            self._add(from_error(result, self._store), unless_known=True)
        elif isinstance(result, SamerunError):
            self._scan_result.note(result, job.file)
        elif isinstance(result, Checked):
            for error in result.damage:
                self._add(from_error(error, self._store))
            if result.vouched:
                self._vouched[job.file].append((job.start, job.end))
                self._scan_result.by_crc[job.file] += job.end - job.start

    def unvouched(self) -> list[str]:
        """After the scan: the keys of tensors with selected bytes that no checksum covered."""
        keys: dict[str, None] = {}
        for name in self._names:
            vouched, file = Spans(self._vouched[name]), self._structure.files[name]
            for tensor, piece in zip(file.tensors, file.pieces, strict=True):
                span = piece.offset, piece.offset + piece.length
                if all(piece.shape) and self._wanted(name, span) and not vouched.holds(span):
                    keys[tensor.key] = None
        return list(keys)

    def _sort_guards(self) -> None:
        """Divides the guards into those that are checked whole, and large entries that are checked in blocks."""
        large: list[Guard] = []
        for name in self._names:
            file = self._structure.files[name]
            tensors = file.tensor_spans() if self._selection else Spans()
            for guard in dict.fromkeys(file.guards):
                span = guard.offset, guard.offset + guard.length
                if not self._wanted(name, _payload(guard, tensors)) or not self._is_there(name, span):
                    continue
                if guard.length > _SMALL_BYTES:
                    large.append(guard)
                else:
                    self._whole[name].append(guard)
        large.sort(key=lambda guard: (guard.file, guard.offset, guard.length))
        units = ((self._store, guard) for guard in large)
        threads = 4 * self._store.readers  # each only waits for a few small reads
        for (_, guard), sums in run_units(_sums_in, units, threads=threads, executor=self._executor):
            before = self._sums[guard.file]
            if sums is None or (before and sums and before[-1].end > sums[0].start):
                self._whole[guard.file].append(guard)
            elif sums:
                before += sums
                self._vouched[guard.file].append((guard.offset, guard.offset + guard.length))

    def _wanted(self, name: str, span: Span) -> bool:
        return self._selection is None or self._selection[name].touches((span[0], max(span[1], span[0] + 1)))

    def _is_there(self, name: str, span: Span) -> bool:
        """False if the file is missing or too short, which the structure's flaws already report."""
        return span[1] <= self._store.files().get(name, -1)

    def _decoding_jobs(self, name: str) -> Iterator[FunctionJob]:
        """Jobs that decode each encoded piece, to check that it has the dtype and shape that the index gives."""
        file = self._structure.files[name]
        spans: dict[Span, FunctionJob] = {}
        for tensor, piece in zip(file.tensors, file.pieces, strict=True):
            span = piece.offset, piece.offset + piece.length
            if piece.encoding is not None and self._wanted(name, span) and self._is_there(name, span):
                # Of a large zip that is checked in parts only the ends are read, so nothing is fetched ahead for it.
                end = span[0] if piece.length > _SMALL_BYTES and self._sums[name] else span[1]
                spans[span] = FunctionJob(name, span[0], end, _open_piece, (piece, tensor.dtype))
        return iter(spans.values())

    def _blocks_of_sums(self, name: str) -> Iterator[BlockJob]:
        for span in Spans((entry.start, entry.end) for entry in self._sums[name]):
            for start, end in cut(span):
                yield BlockJob(name, start, end)

    def _with_crc_spans(self, block: BlockJob) -> BlockJob:
        sums, spans = self._sums[block.file], []
        index = bisect_right(sums, block.start, key=_end)
        while index < len(sums) and sums[index].start < block.end:
            spans.append((max(sums[index].start, block.start), min(sums[index].end, block.end)))
            index += 1
        return BlockJob(block.file, block.start, block.end, block.algorithm, block.expected, tuple(spans))

    def _extend(self, name: str, span: Span, crc: int) -> None:
        entry = self._sums[name][bisect_right(self._sums[name], span[0], key=_end)]
        length = span[1] - span[0]
        entry.crc = zlib_ng.crc32_combine(entry.crc, crc, length)
        entry.done += length
        self._scan_result.by_crc[name] += length
        if entry.done == entry.end - entry.start and entry.crc != entry.expected:
            reason = f"the zip entry {entry.name} does not match its CRC-32"
            self._add(Damage("corrupt", name, reason, (entry.start, entry.end)))

    def _add(self, damage: Damage, *, unless_known: bool = False) -> None:
        last = self._scan_result.damage[-1] if self._scan_result.damage else None
        if damage.file is None or damage.span is None:
            self._scan_result.damage.append(damage)
            return
        is_known = last and last.file == damage.file and Spans([damage.span]).touches(last.span or (0, 0))
        if not (unless_known and is_known):
            self._scan_result.damage.append(damage._replace(zeros=self._zeros(damage.file, damage.span)))

    def _zeros(self, name: str, span: Span) -> Span | None:
        """The longest run of zeros in a damaged span. It is only a hint, so the bytes read for it are limited."""
        zeros = None
        if self._is_there(name, span) and self._read_again + span[1] - span[0] <= _MOST_READ_AGAIN_BYTES:
            self._read_again += span[1] - span[0]
            for start, end in cut(span):
                zeros = longer(zeros, longest_zeros(self._store.read(name, start, end - start), start))
        return zeros


def _payload(guard: Guard, tensors: Spans) -> Span:
    """A guard's bytes without the zip headers, which a selection of other tensors also includes."""
    stored = stored_crc(guard)
    if stored:
        return stored.offset, stored.offset + stored.length
    whole = guard.offset, guard.offset + guard.length
    return tensors.hull_within(whole) or whole


def _sums_in(unit: tuple[Store, Guard]) -> list[_EntryCrc] | None:
    """The stored entries within a guard. None if it must be checked whole; that check reports any read error."""
    store, guard = unit
    found = [stored_crc(guard)]
    if guard.kind == "zip":
        ends = (guard.offset, guard.offset + guard.length - _ZIP_ENDS_BYTES)
        store = store.preload(Range(guard.file, offset, _ZIP_ENDS_BYTES) for offset in ends)
        try:
            found = [stored_crc(entry) for entry in entry_guards(store, guard)]
        except SamerunError:
            return None
    entries = []
    for stored in found:
        if stored is None:
            return None
        if stored.length:
            entries.append(_EntryCrc(stored.name, stored.offset, stored.offset + stored.length, stored.crc))
    return entries


def _open_piece(store: Store, piece: Piece, dtype: DType) -> None:
    assert piece.encoding is not None
    piece.encoding.open(store, piece, dtype)


def _start(job: ScanJob) -> int:
    return job.start


def _end(entry: _EntryCrc) -> int:
    return entry.end
