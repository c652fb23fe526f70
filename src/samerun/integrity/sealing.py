"""Makes a seal's records, in one pass that also checks the format's own checksums."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Executor

from samerun.core.checkpoint import Guard
from samerun.core.pieces import Piece
from samerun.formats.guards import stored_crc
from samerun.integrity.checksums import Checksums
from samerun.integrity.scan import BlockJob, BlockResult, ScanJob, cut, scan
from samerun.integrity.scan_result import ScanResult
from samerun.integrity.structure import FileStructure, Structure
from samerun.seals.manifest import FileRecord, pack_labels, table_row


def record_files(
    names: list[str], structure: Structure, algorithm: str, scan_result: ScanResult, executor: Executor | None
) -> dict[str, FileRecord]:
    """The records are whole only if `scan_result` gains no damage and no unreadable file."""
    store, checksums = scan_result.store, Checksums(structure, names, None, scan_result, executor)
    files = {name: structure.files.get(name) or FileStructure(store.size(name), "other") for name in names}
    tables = {name: bytearray() for name in names}

    def jobs() -> Iterator[ScanJob]:
        for name, file in files.items():
            # Opened here whoever reads it, so that a later change shows; and a dangling link is listed as empty.
            store.read(name, 0, 0)
            parts = itertools.pairwise(_breaks(file, store.size(name)))
            spans = itertools.chain.from_iterable(map(cut, parts))
            blocks = (BlockJob(name, start, end, algorithm) for start, end in spans)
            yield from checksums.jobs(name, blocks)

    for job, result in scan(store, jobs(), total=sum(map(store.size, names)), executor=executor):
        checksums.note(job, result)
        if isinstance(result, BlockResult):
            tables[job.file] += table_row(job.end, result.digest)
    return {
        name: FileRecord(store.size(name), file.role, bytes(tables[name]), pack_labels(file.labels()))
        for name, file in files.items()
    }


def _breaks(file: FileStructure, size: int) -> list[int]:
    """The offsets at which blocks must end: the bounds of the file, its tensors and its DCP items."""
    parts: list[Piece | Guard] = [*file.pieces, *(guard for guard in file.guards if stored_crc(guard) is None)]
    breaks = {0, size}
    for part in parts:
        breaks.update((part.offset, part.offset + part.length))
    return sorted(position for position in breaks if position <= size)
