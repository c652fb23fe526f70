"""A local file or folder."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from samerun.core.errors import NotFoundError, ReadError
from samerun.core.numbers import Array
from samerun.core.source import Range
from samerun.core.work import usable_cores
from samerun.kernels.ranges import read_fully, read_ranges
from samerun.storage.atomic import write_atomically
from samerun.storage.listing import Listing, Stamp, changed
from samerun.storage.preloaded import Preloaded
from samerun.storage.store import Store

_MOST_OPEN_FILES = 64
_SMALL_BYTES = 16 << 10
_WIDEST_GAP = 2 << 10
_MOST_PRELOADED_BYTES = 32 << 20


class _OpenFile:
    """Closes when the last reader lets go, so that the cache can drop a file that a thread is still reading."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)


class LocalStore(Store):
    """Reads with `preadv` rather than `mmap`, which dies of SIGBUS when a file shrinks."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        # More threads than cores lose more to the GIL than they gain by keeping reads in flight.
        self.readers = min(max(usable_cores(), 2), 16)
        try:
            status = os.stat(path)
        except OSError as error:
            raise _opening_error(error, path) from None
        self.single = not stat.S_ISDIR(status.st_mode)
        if self.single and not stat.S_ISREG(status.st_mode):
            raise ReadError("not a regular file or a folder", file=path)
        absolute = os.path.join(os.getcwd(), path)
        self.root = os.path.dirname(absolute) if self.single else absolute
        self._listed = Listing({os.path.basename(absolute): _stamp(status)}) if self.single else None
        self._is_copy = False
        self._touched: set[str] = set()
        # By name and thread: Linux reads ahead for each open file, and threads that shared one would defeat that.
        self._open: dict[tuple[str, int], _OpenFile] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        self._listing()
        return {**self.__dict__, "_open": {}, "_lock": None, "_touched": set(), "_is_copy": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def files(self) -> Mapping[str, int]:
        return self._listing().sizes

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        self._read(name, read_fully, offset, buffer)

    def read_ranges(self, name: str, table: Array, buffer: memoryview) -> None:
        self.size(name)
        try:
            self._read(name, read_ranges, table, buffer)
        except ReadError:
            # Checking first would take as long as the read. A range past the listed size is damage, not a failed read.
            self.require_ranges(name, table)
            raise

    def preload(self, ranges: Iterable[Range]) -> Store:
        """Small neighbours are read in one call: each call hands over the GIL, and may have to open its file again."""
        sizes, held, room = self.files(), {}, _MOST_PRELOADED_BYTES
        for span in _neighbourhoods(span for span in ranges if 0 < span.length <= _SMALL_BYTES):
            # A range that lies outside its file, or on a bad sector, is left for the read that needs it to report.
            if span.length <= room and 0 <= span.offset <= sizes.get(span.file, 0) - span.length:
                with suppress(ReadError):
                    held[span] = self.read(*span)
                    room -= span.length
        return Preloaded(self, held) if held else self

    def assert_unchanged(self) -> None:
        for name in sorted(self._touched):
            try:
                status = os.stat(os.path.join(self.root, name))
            except OSError as error:
                raise _read_error(error, self.describe(name)) from None
            self._compare(name, status)

    def last_change(self) -> float | None:
        return max((modified / 1e9 for _, (modified, _) in self._listing().stamps.values()), default=None)

    def write(self, name: str, data: bytes) -> None:
        write_atomically(os.path.join(self.root, name), data)

    def _read(self, name: str, read: Callable[[int, Any, memoryview], bool], where: Any, buffer: memoryview) -> None:
        try:
            file = self._open.get((name, threading.get_ident())) or self._open_file(name)
            if not read(file.descriptor, where, buffer):
                raise changed(self.describe(name))
            # The original cannot know what a copy in another process has read, so the copy checks as it goes.
            if self._is_copy:
                self._compare(name, os.fstat(file.descriptor))
        except OSError as error:
            raise _read_error(error, self.describe(name)) from None

    def _open_file(self, name: str) -> _OpenFile:
        file = _OpenFile(os.open(os.path.join(self.root, name), os.O_RDONLY))
        self._compare(name, os.fstat(file.descriptor))
        with self._lock:
            self._touched.add(name)
            if len(self._open) >= _MOST_OPEN_FILES:
                del self._open[next(iter(self._open))]
            self._open[name, threading.get_ident()] = file
        return file

    def _compare(self, name: str, status: os.stat_result) -> None:
        if _stamp(status) != self._listing().stamps[name]:
            raise changed(self.describe(name))

    def _listing(self) -> Listing:
        if self._listed is None:
            try:
                self._listed = Listing(_walk(self.root))
            except OSError as error:
                raise _read_error(error, error.filename or self.location) from None
        return self._listed


def list_folder(path: str) -> tuple[list[str], list[str]]:
    try:
        with os.scandir(path) as entries:
            kinds = sorted((entry.name, entry.is_dir()) for entry in entries)
    except NotADirectoryError:
        raise ReadError("not a folder", file=path) from None
    except OSError as error:
        raise _opening_error(error, path) from None
    return [name for name, folder in kinds if folder], [name for name, folder in kinds if not folder]


def _neighbourhoods(ranges: Iterable[Range]) -> Iterator[Range]:
    """In order, the stretches that hold two or more of the ranges and little else."""
    file, start, end, members = "", 0, 0, 0
    for name, offset, length in sorted(ranges):
        if members and name == file and offset <= end + _WIDEST_GAP:
            end, members = max(end, offset + length), members + 1
            continue
        if members > 1:
            yield Range(file, start, end - start)
        file, start, end, members = name, offset, offset + length, 1
    if members > 1:
        yield Range(file, start, end - start)


def _walk(root: str) -> dict[str, Stamp]:
    """Follows symbolic links, as in a Hugging Face cache, but not back into a folder that it is inside."""
    stamps: dict[str, Stamp] = {}
    pending = [("", frozenset([os.path.realpath(root)]))]
    while pending:
        prefix, ancestors = pending.pop()
        with os.scandir(os.path.join(root, prefix)) as entries:
            for entry in entries:
                if entry.is_dir():
                    real = os.path.realpath(entry.path)
                    if real not in ancestors:
                        pending.append((f"{prefix}{entry.name}/", ancestors | {real}))
                elif entry.is_file():
                    stamps[prefix + entry.name] = _stamp(entry.stat())
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    # Listed as empty, so that it is reported rather than overlooked; opening it fails.
                    stamps[prefix + entry.name] = (0, (0, 0))
    return stamps


def _stamp(status: os.stat_result) -> Stamp:
    """The size and both times. `rsync -t` and `cp -p` keep the modification time, but nothing keeps the change time."""
    return status.st_size, (status.st_mtime_ns, status.st_ctime_ns)


def _read_error(error: OSError, file: str) -> ReadError:
    reason = error.strerror or str(error)
    return ReadError(reason[:1].lower() + reason[1:], file=file)


def _opening_error(error: OSError, path: str) -> ReadError:
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
        return NotFoundError("no such file or folder", file=path)
    return _read_error(error, path)
