"""A DCP writer that seals what it writes."""

import contextlib
import os
from collections.abc import Generator
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from samerun import storage
from samerun.core.errors import SamerunError
from samerun.seals.digests import DEFAULT_ALGORITHM, hasher_type
from samerun.seals.find import own_seal
from samerun.seals.labels import Label
from samerun.seals.manifest import ONLY_FILE, FileRecord, encode, pack_labels
from samerun.seals.writing import SealingStream


class SealingWriter(FileSystemWriter):
    """`FileSystemWriter`, with the same arguments, for `dcp.save` and `dcp.async_save`.

    Each rank hashes its own bytes on their way to its files; nothing is read back. The seal is written last.
    """

    use_collectives = True  # before PyTorch 2.9 there is no other way, and no such attribute

    def __init__(self, path: storage.Location, *args: Any, algorithm: str = DEFAULT_ALGORITHM, **kwargs: Any) -> None:
        super().__init__(path, *args, **kwargs)
        hasher_type(algorithm)
        self.fs = self._files = _SealingFileSystem(algorithm)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = super().write_data(plan, planner).wait()
        written = self._files.take()
        # FileSystemWriter lets its other threads die without a word, on a full disk for one.
        if len(results) != len(plan.items):
            raise SamerunError(f"only {len(results)} of {len(plan.items)} items were written", file=str(self.path))
        labels = _labels(plan, results) if self._writes_torch_items() else {}
        records = {}
        for name, (size, table) in written.items():
            records[name] = FileRecord(size, "data", table, pack_labels(labels.get(name, ())))
        # The records travel to the coordinator as one more result, which `finish` takes out.
        future: Future[list[WriteResult]] = Future()
        future.set_result([*results, WriteResult(MetadataIndex("seal"), 0, records)])
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, [of_rank[:-1] for of_rank in results])
        records = {name: FileRecord(size, "index", table, b"") for name, (size, table) in self._files.take().items()}
        for of_rank in results:
            records |= of_rank[-1].storage_data
        if self.use_collectives:
            self._write_seal(own_seal(self.path, single=False), records)
            return
        # No rank knows of another's files, so each file gets a seal of its own.
        for name, record in records.items():
            self._write_seal(own_seal(storage.join(self.path, name), single=True), {ONLY_FILE: record})

    def _writes_torch_items(self) -> bool:
        chosen = getattr(self, "serialization_format", None)  # older versions of PyTorch offer no choice
        return chosen is None or bool(chosen.value == "torch_save")

    def _write_seal(self, location: str, records: dict[str, FileRecord]) -> None:
        # Trainers put files of their own beside these, so others are not out of place.
        storage.write(location, encode(records, self._files.algorithm, exhaustive=False)[0])


class _SealingFileSystem(FileSystem):
    def __init__(self, algorithm: str) -> None:
        self.algorithm = algorithm
        self._written: dict[str, tuple[int, bytes]] = {}

    def take(self) -> dict[str, tuple[int, bytes]]:
        """The size and block table of each file written since the last call."""
        written, self._written = self._written, {}
        return written

    @contextlib.contextmanager
    def create_stream(self, path: storage.Location, mode: str) -> Generator[SealingStream, None, None]:
        with open(path, mode) as file:
            stream = SealingStream(file, self.algorithm)
            yield stream
        self._written[os.path.basename(path)] = stream.size, stream.table()

    def rename(self, path: storage.Location, new_path: storage.Location) -> None:
        super().rename(path, new_path)
        self._written[os.path.basename(new_path)] = self._written.pop(os.path.basename(path))


def _labels(plan: SavePlan, results: list[WriteResult]) -> dict[str, list[Label]]:
    chunks = {item.index: item.tensor_data.chunk for item in plan.items if item.tensor_data}
    labels: dict[str, list[Label]] = {}
    for result in results:
        place, chunk = result.storage_data, chunks.get(result.index)
        start, shape = (tuple(chunk.offsets), tuple(chunk.sizes)) if chunk else (None, None)
        label = Label(place.offset, place.length, result.index.fqn, start, shape)
        labels.setdefault(place.relative_path, []).append(label)
    return labels
