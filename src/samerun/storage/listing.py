"""What a store's files were when it listed them."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

from samerun.core.errors import ReadError

Stamp = tuple[int, Any]
"""A file's size, and whatever else changes when it is rewritten: a time or an ETag."""


class Listing:
    """Travels with every work unit, so it is packed once, and unpacked once in each process."""

    def __init__(self, stamps: Mapping[str, Stamp]) -> None:
        self.stamps = stamps
        self.sizes = {name: stamps[name][0] for name in sorted(stamps)}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._packed,)

    @functools.cached_property
    def _packed(self) -> bytes:
        import pickle

        return zlib.compress(pickle.dumps(self.stamps), 1)


@functools.lru_cache(maxsize=8)
def _unpack(packed: bytes) -> Listing:
    import pickle

    return Listing(pickle.loads(zlib.decompress(packed)))


def changed(file: str) -> ReadError:
    return ReadError("the file changed while it was being read", file=file, fix="Try again when nothing writes to it.")
