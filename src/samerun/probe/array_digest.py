"""The digest of `digest.py`, for a NumPy array. Only a job that has NumPy imports this."""

from typing import Any

import numpy as np

from . import digest

_SLICE_WORDS = 16 * digest.BLOCK_WORDS


def of_array(items: Any) -> int:
    raw = _bytes_of(items)
    return digest.of_memory(raw.ctypes.data, raw.size) if digest.compiled else in_numpy(raw)


def _bytes_of(items: Any) -> Any:
    return np.ascontiguousarray(items).reshape(-1).view(np.uint8)


def in_numpy(items: Any) -> int:
    """The same, without the compiled code."""
    raw = _bytes_of(items)
    words = (np.concatenate([raw, np.zeros(-raw.size % 8, np.uint8)]) if raw.size % 8 else raw).view("<i8")
    keys = np.resize(np.frombuffer(digest.KEYS, "<i8"), min(words.size, _SLICE_WORDS))
    sums = [np.zeros(0, np.int64)]
    for start in range(0, words.size, _SLICE_WORDS):
        mixed = words[start : start + _SLICE_WORDS] ^ keys[: words.size - start]
        sums.append(np.add.reduceat(mixed * (mixed >> 32), np.arange(0, mixed.size, digest.BLOCK_WORDS)))
    total = np.concatenate(sums)
    total = (total + np.arange(total.size)) * digest.ODD
    return int((int(((total ^ total >> 29) * digest.ODD).sum()) + raw.size) % 2**64)
