"""A file that is sealed as it is written."""

import io
from typing import IO, Any

from samerun.seals.digests import hasher_type
from samerun.seals.manifest import BLOCK_BYTES, table_row


class SealingStream(io.RawIOBase):
    """Writes through to a file, and keeps the table of its blocks. A block ends wherever the writer asks `tell()`."""

    def __init__(self, file: IO[bytes], algorithm: str) -> None:
        super().__init__()
        self._file = file
        self._new_hasher = hasher_type(algorithm)
        self._hasher = self._new_hasher()
        self._block_start = 0
        self.size = 0
        self._table = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        view = rest = memoryview(data).cast("B")
        self._file.write(view)
        while rest:
            part = rest[: self._block_start + BLOCK_BYTES - self.size]
            self._hasher.update(part)
            self.size, rest = self.size + len(part), rest[len(part) :]
            if self.size - self._block_start == BLOCK_BYTES:
                self._end_block()
        return len(view)

    def tell(self) -> int:
        self._end_block()
        return self.size

    def flush(self) -> None:
        if not self._file.closed:
            self._file.flush()

    def fileno(self) -> int:
        self._file.flush()  # what is asked for is about to be synced
        return self._file.fileno()

    def table(self) -> bytes:
        self._end_block()
        return bytes(self._table)

    def _end_block(self) -> None:
        if self.size > self._block_start:
            self._table += table_row(self.size, self._hasher.digest())
            self._hasher, self._block_start = self._new_hasher(), self.size
