"""The hash functions that a seal can use."""

import functools
import importlib
from collections.abc import Callable
from typing import Protocol

from xxhash import xxh3_128_digest

from samerun.core.errors import UsageError

DEFAULT_ALGORITHM = "xxh3"
_HOMES = {"xxh3": ("xxhash", "xxh3_128"), "blake3": ("blake3", "blake3"), "sha256": ("hashlib", "sha256")}
ALGORITHMS = tuple(_HOMES)
_SMALL_BYTES = 64 << 10  # a hasher hands over the GIL, which costs more than hashing this much


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> object: ...

    def digest(self) -> bytes: ...


@functools.cache
def hasher_type(algorithm: str) -> Callable[[], Hasher]:
    if algorithm not in _HOMES:
        raise UsageError(f"unknown algorithm {algorithm!r}: choose from {', '.join(ALGORITHMS)}")
    module, name = _HOMES[algorithm]
    new: Callable[[], Hasher] = getattr(importlib.import_module(module), name)
    return new


def digest_of(algorithm: str, data: bytes | memoryview) -> bytes:
    if algorithm == "xxh3" and len(data) <= _SMALL_BYTES:
        return xxh3_128_digest(data)
    hasher = hasher_type(algorithm)()
    hasher.update(data)
    return hasher.digest()
