"""A 64-bit digest of a tensor's bytes. Compiled code (digest.c) and torch/device_digest.py give the same value.

Each 8-byte word is XORed with a key for its place in a 16 kB block, and multiplied by its own upper half. Each block's
sum is scrambled with the block's number. So order counts, and two sign flips do not cancel as they would in a sum.
"""

import ctypes
import glob
import hashlib
import os
from typing import Any

BLOCK_WORDS = 2048
ODD = 0x9E3779B97F4A7C15 - 2**64
KEYS = hashlib.shake_128(b"samerun trace 1").digest(8 * BLOCK_WORDS)


def _load() -> Any:
    for path in glob.glob(os.path.join(glob.escape(os.path.dirname(__file__)), "_digest*.so")):
        try:
            function = ctypes.CDLL(path).samerun_digest
        except (OSError, AttributeError):
            continue
        function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
        function.restype = ctypes.c_uint64
        return function
    return None


compiled: Any = None if os.environ.get("SAMERUN_PROBE_PURE") else _load()


def of_memory(address: int, length: int) -> int:
    digest: int = compiled(address, length, KEYS)
    return digest


def sampled(count: int, samples: int) -> slice:
    """Which of `count` elements go into a summary beside the digest."""
    stride = count // samples | 1  # an odd one does not stay in one column
    return slice(0, min(count, stride * samples), stride)
