"""A file or folder at a URL, read by ranges."""

import functools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from samerun.core.numbers import Array
from samerun.core.source import Range
from samerun.storage.backends import backend_for
from samerun.storage.backends.base import CONNECTIONS, Backend
from samerun.storage.listing import Listing, changed
from samerun.storage.locations import join, parent
from samerun.storage.preloaded import Preloaded, copy_into
from samerun.storage.ranges import REQUEST_BYTES, ReadAhead, plan, split
from samerun.storage.store import Store

_MOST_PRELOADED_BYTES = 64 << 20
_LONG_READ_REQUESTS = 8
_CHEAP_REQUEST_BYTES = 1 << 20
_SMALL_FILE_BYTES = 128 << 10


@functools.cache
def _requests(pid: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child inherits the object and none of its threads."""
    return ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="samerun-fetch")


class RemoteStore(Store):
    # Each reader holds a work unit in memory, and has several requests in flight for it.
    readers = 6
    remote = True

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.describe())
        self.single, stamps = backend.contents()
        self._backend = backend
        self._listing = Listing(stamps)
        self._touched: set[str] = set()
        self._copied = False
        self._recent = ReadAhead()

    def __getstate__(self) -> dict[str, Any]:
        self._copied = True
        return {**self.__dict__, "_touched": set(), "_copied": False, "_recent": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _recent=ReadAhead())

    def files(self) -> Mapping[str, int]:
        return self._listing.sizes

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        while buffer:
            data = self._recent.held_from(name, offset)
            if not data and len(buffer) > REQUEST_BYTES:
                for part in self._in_parts(Range(name, offset, len(buffer))):
                    offset, buffer = copy_into(memoryview(part), offset, buffer)
                return
            if not data:
                span = self._recent.widen(self._whole_if_small(Range(name, offset, len(buffer))), self.size(name))
                fetched = self._fetch(span)
                self._recent.keep(span, fetched)
                data = memoryview(fetched)[offset - span.offset :]
            offset, buffer = copy_into(data, offset, buffer)

    def read_ranges(self, name: str, table: Array, buffer: memoryview) -> None:
        store = self.preload(Range(name, offset, length) for offset, length, _ in table.tolist())
        Store.read_ranges(store, name, table, buffer)

    def for_scattered_reads(self, needed: Range, whole: Range) -> Store:
        """Fetches a small `needed` in one request. For a large one, `whole` is fetched once, to a temporary file."""
        from samerun.storage.expanded import spooled

        if needed.length <= _CHEAP_REQUEST_BYTES:
            return self.preload([needed])
        self.require(*whole)
        return spooled(self, whole, self._in_parts(whole))

    def preload(self, ranges: Iterable[Range]) -> Store:
        # A range that lies outside its file is left for the read to report.
        sizes = self.files()
        wanted = [span for span in ranges if 0 <= span.offset < span.offset + span.length <= sizes.get(span.file, 0)]
        requests, room = {}, _MOST_PRELOADED_BYTES
        for span in plan(map(self._whole_if_small, wanted)):
            if len(self._recent.held_from(span.file, span.offset)) < span.length <= room:
                requests[span] = self._start(span)
                room -= span.length
        return Preloaded(self, requests)

    def assert_unchanged(self) -> None:
        # What copies in other processes have read is not known here.
        names = sorted(self.files() if self._copied else self._touched)
        now = self._backend.contents().stamps if names else {}
        for name in names:
            if now.get(name) != self._listing.stamps[name]:
                raise changed(self.describe(name))

    def write(self, name: str, data: bytes) -> None:
        url = self._backend.url
        backend_for(join(parent(url) if self.single else url, name)).write(data)

    def _fetch(self, span: Range) -> bytes:
        self._touched.add(span.file)
        name = "" if self.single else span.file
        data = self._backend.fetch(name, span.offset, span.length, self._listing.stamps[span.file])
        if self.size(span.file) <= _SMALL_FILE_BYTES:
            self._recent.keep(span, data)
        return data

    def _whole_if_small(self, span: Range) -> Range:
        """All of a small file, whose start, end and middle would otherwise each cost a request."""
        size = self.size(span.file)
        return Range(span.file, 0, size) if size <= _SMALL_FILE_BYTES else span

    def _start(self, span: Range) -> Future[bytes]:
        return _requests(os.getpid()).submit(self._fetch, span)

    def _in_parts(self, span: Range) -> Iterator[bytes]:
        """A long range's bytes in order, with several requests in flight."""
        parts = deque(split(span))
        pending: deque[Future[bytes]] = deque()
        while parts or pending:
            while parts and len(pending) < _LONG_READ_REQUESTS:
                pending.append(self._start(parts.popleft()))
            yield pending.popleft().result()
