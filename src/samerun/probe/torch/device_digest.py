"""The digest of `probe/digest.py` in torch ops, for many tensors of one device at once.

The device sums each block, with a few kernel launches for many tensors. The host joins those sums into digests.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

from ..digest import BLOCK_WORDS, KEYS, ODD

# Tensors are joined as int32: a float32 scalar then needs no copy of its own, and bytes would be slow to copy.
_BLOCK_INTS = 2 * BLOCK_WORDS
_BLOCK_BYTES = 8 * BLOCK_WORDS
# On a CPU the temporaries must stay in cache; elsewhere each op is a kernel launch.
_CPU_BLOCKS, _DEVICE_BLOCKS = 16, 4096


def block_sums(flats: Sequence[torch.Tensor]) -> torch.Tensor:
    """The sum of each block of each contiguous 1-D tensor, in order, on their device. Nothing is synchronised."""
    keys = _keys(flats[0].device)
    sums = []
    for pieces in _batches(flats, keys.view(torch.int32)):
        words = torch.cat(pieces).view(torch.int64).view(-1, BLOCK_WORDS)
        words.bitwise_xor_(keys)
        sums.append(words.mul_(words >> 32).sum(1))
    return torch.cat(sums)


def digests(sums: torch.Tensor, lengths: Sequence[int]) -> list[int]:
    """The digests, as signed numbers, of tensors of these lengths in bytes, from their `block_sums` on the host."""
    sizes = torch.tensor(lengths, device="cpu")
    counts = (sizes + _BLOCK_BYTES - 1) // _BLOCK_BYTES
    ends = counts.cumsum(0)
    block_numbers = torch.arange(len(sums), device="cpu") - (ends - counts).repeat_interleave(counts)
    scrambled = (sums + block_numbers) * ODD
    scrambled = (scrambled ^ (scrambled >> 29)) * ODD
    running_totals = scrambled.cumsum(0)[ends - 1]
    totals = running_totals.diff(prepend=sizes.new_zeros(1))
    return (totals + sizes).tolist()


def _batches(flats: Sequence[torch.Tensor], keys: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Lists of int32 pieces. Each list makes up a bounded number of whole blocks."""
    limit = _BLOCK_INTS * (_CPU_BLOCKS if keys.is_cpu else _DEVICE_BLOCKS)
    zero = keys.new_zeros(1)
    batch: list[torch.Tensor] = []
    size = 0
    for flat in flats:
        for piece in _as_ints(flat).split(limit):
            if size + len(piece) > limit:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += len(piece)
            if size % 2:
                batch.append(zero)
                size += 1
            if used := size % _BLOCK_INTS:
                batch.append(keys[used:])  # XORed with themselves, the keys add nothing to the block's sum
                size += _BLOCK_INTS - used
    yield batch


def _as_ints(flat: torch.Tensor) -> torch.Tensor:
    raw = flat.view(torch.uint8)
    if len(raw) % 4 or raw.storage_offset() % 4:
        raw = torch.cat([raw, raw.new_zeros(-len(raw) % 4)])
    return raw.view(torch.int32)


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray(KEYS), dtype=torch.int64).to(device)
