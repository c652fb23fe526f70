"""digest.c without torch, so that `make sanitize` can run it."""

import ctypes
import random

import numpy as np
import pytest

from samerun.probe import digest
from samerun.runs import inventory

BLOCK = 8 * digest.BLOCK_WORDS
LENGTHS = [*range(140), *(blocks * BLOCK + rest for blocks in (1, 2, 17) for rest in range(-9, 10))]


@pytest.mark.parametrize("offset", range(8))
def test_any_length_at_any_alignment(offset):
    """Each buffer ends where its allocation does, so that a sanitizer sees one byte too many being read."""
    libc, data = ctypes.CDLL(None), random.Random(offset).randbytes(max(LENGTHS))
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for length in LENGTHS:
        start = libc.malloc(offset + length)
        ctypes.memmove(start + offset, data, length)
        found = digest.of_memory(start + offset, length)
        libc.free(start)
        assert f"{found:016x}" == inventory.digest(np.frombuffer(data[:length], np.uint8)), length
