"""A 64-bit digest of a tensor's bytes. Compiled code (digest.c) and torch ops on any device give the same value.

Each 8-byte word is XORed with a key for its place in a 16 kB block, and multiplied by its own upper half. Each block's
sum is scrambled with the block's number. So order counts, and two sign flips do not cancel as they would in a sum.
"""

import ctypes
import functools
import glob
import hashlib
import os
from typing import Any

BLOCK_WORDS = 2048
ODD = 0x9E3779B97F4A7C15 - 2**64
KEYS = hashlib.shake_128(b"samerun trace 1").digest(8 * BLOCK_WORDS)
# On a CPU the temporaries must stay in cache; elsewhere each op is a kernel launch.
_CPU_BLOCKS, _DEVICE_BLOCKS = 16, 4096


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


def on_device(flat: Any) -> Any:
    """The digest of a contiguous 1-D tensor, as an int64 tensor beside it. Nothing is synchronised."""
    import torch

    raw = flat.view(torch.uint8)
    length = raw.numel()
    if length % 8 or raw.storage_offset() % 8:
        raw = torch.cat([raw, raw.new_zeros(-length % 8)])
    words, keys = raw.view(torch.int64), _keys(flat.device)
    whole = words.numel() // BLOCK_WORDS * BLOCK_WORDS
    blocks = words[:whole].view(-1, BLOCK_WORDS)
    parts = list(blocks.split(_CPU_BLOCKS if flat.is_cpu else _DEVICE_BLOCKS)) if whole else []
    sums = [_mix(part ^ keys).sum(1) for part in parts]
    if rest := words.numel() - whole:
        sums.append(_mix(words[whole:] ^ keys[:rest]).sum(0, keepdim=True))
    total = torch.cat(sums)
    total = total.add_(torch.arange(len(total), device=flat.device)).mul_(ODD)
    return total.bitwise_xor_(total >> 29).mul_(ODD).sum(0, keepdim=True).add_(length)


def _mix(words: Any) -> Any:
    return words.mul_(words >> 32)


@functools.cache
def _keys(device: Any) -> Any:
    import torch

    return torch.frombuffer(bytearray(KEYS), dtype=torch.int64).to(device)
