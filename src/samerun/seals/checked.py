"""A file that is checked as it is read."""

from collections.abc import Mapping

from samerun.core.errors import DamageError
from samerun.core.source import Range
from samerun.seals.digests import digest_of
from samerun.seals.labels import Span, byte_range
from samerun.seals.manifest import SealedFile
from samerun.storage import Store

_MOST_KEPT_BLOCKS = 4  # a zip's reader goes back and forth between its first blocks and its last
_BLOCKS_AHEAD = 32


class CheckedStore(Store):
    """One sealed file, for one thread. A read gives the bytes that were sealed, or raises.

    Whole blocks are read straight into the caller's buffer and hashed there, so they cost no copy.
    """

    single = True

    def __init__(self, store: Store, sealed: SealedFile) -> None:
        super().__init__(store.location)
        self._store, self._sealed = store, sealed
        self._kept: dict[Span, memoryview] = {}

    def files(self) -> Mapping[str, int]:
        return dict.fromkeys(self._store.files(), self._sealed.size)

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        stop = offset + len(buffer)
        blocks = list(self._sealed.blocks((offset, stop))) if buffer else []
        store = self._store
        for index, (span, digest) in enumerate(blocks):
            start, end = span
            if index % _BLOCKS_AHEAD == 0 and len(blocks) > 2:
                ahead = blocks[index : index + _BLOCKS_AHEAD]
                store = self._store.preload(Range(name, a, b - a) for (a, b), _ in ahead)
            low, high = max(start, offset), min(end, stop)
            if (low, high) == span and span not in self._kept:
                self._fill(store, name, span, digest, buffer[low - offset : high - offset])
                continue
            if span not in self._kept:
                block = memoryview(bytearray(end - start))
                self._fill(store, name, span, digest, block)
                self._kept[span] = block
                if len(self._kept) > _MOST_KEPT_BLOCKS:
                    del self._kept[next(iter(self._kept))]
            buffer[low - offset : high - offset] = self._kept[span][low - start : high - start]

    def assert_unchanged(self) -> None:
        self._store.assert_unchanged()

    def _fill(self, store: Store, name: str, span: Span, digest: bytes, buffer: memoryview) -> None:
        store.read_into(name, span[0], buffer)
        if digest_of(self._sealed.seal.algorithm, buffer) != digest:
            reason = f"{byte_range(span)} do not match the seal"
            raise DamageError(reason, file=self.location, offset=span[0], length=len(buffer))
