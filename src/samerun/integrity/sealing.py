"""What a seal is to say of a store's files, from one pass that also checks the format's own checksums."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Executor

from samerun.core.checkpoint import Guard
from samerun.core.pieces import Piece
from samerun.formats.guards import stored_crc
from samerun.integrity.checksums import Checksums
from samerun.integrity.layout import FileLayout, Layout
from samerun.integrity.scan import Block, Job, Reading, cut, scan
from samerun.integrity.tally import Tally
from samerun.seals.manifest import Record, pack_labels, table_row


def record_files(
    names: list[str], layout: Layout, algorithm: str, tally: Tally, executor: Executor | None
) -> dict[str, Record]:
    """The records are whole only if `tally` gains no damage and no unreadable file."""
    store, checksums = tally.store, Checksums(layout, names, None, tally, executor)
    files = {name: layout.files.get(name) or FileLayout(store.size(name), "other") for name in names}
    tables = {name: bytearray() for name in names}

    def jobs() -> Iterator[Job]:
        for name, file in files.items():
            # Opened here whoever reads it, so that a later change shows; and a dangling link is listed as empty.
            store.read(name, 0, 0)
            spans = (span for part in itertools.pairwise(_breaks(file, store.size(name))) for span in cut(part))
            blocks = (Block(name, *span, algorithm) for span in spans)
            yield from checksums.jobs(name, blocks)

    for job, result in scan(store, jobs(), total=sum(map(store.size, names)), executor=executor):
        checksums.note(job, result)
        if isinstance(result, Reading):
            tables[job.file] += table_row(job.end, result.digest)
    return {
        name: Record(store.size(name), file.role, bytes(tables[name]), pack_labels(file.labels()))
        for name, file in files.items()
    }


def _breaks(file: FileLayout, size: int) -> list[int]:
    """Blocks end where tensors and DCP items do."""
    parts: list[Piece | Guard] = [*file.pieces, *(guard for guard in file.guards if stored_crc(guard) is None)]
    breaks = {0, size}
    for part in parts:
        breaks.update((part.offset, part.offset + part.length))
    return sorted(position for position in breaks if position <= size)
