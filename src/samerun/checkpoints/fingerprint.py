"""One fingerprint of a set of tensors, whatever their format or sharding. docs/fingerprint.md defines it.

Every step is a sum modulo 2**64, so that work units and ranks can each take a part.
"""

import hashlib
from collections.abc import Sequence

from samerun.checkpoints.slabs import Part, each_part
from samerun.core.boxes import Shape
from samerun.core.checkpoint import Checkpoint, Tensor
from samerun.core.errors import UsageError
from samerun.core.reader import Reader
from samerun.core.source import Source
from samerun.kernels.fingerprint import MODULUS, run_starts, sum_runs

VERSION = 1


def hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "little")


def layout_term(dtype: str, shape: Shape) -> int:
    """What a tensor's dtype and shape add, once, to the sum of its words."""
    return hashed(f"{dtype}[{','.join(map(str, shape))}]")


def key_factor(key: str) -> int:
    """What a tensor's fingerprint is multiplied by in the whole. It is odd, so that it loses no change."""
    return hashed(key) | 1


def spelled(number: int) -> str:
    return f"fp{VERSION}:{number % MODULUS:016x}"


def fingerprint_checkpoint(checkpoint: Checkpoint) -> tuple[str, list[str]]:
    """The fingerprint of all the tensors, and that of each. Plain values are no part of it."""
    if checkpoint.flaws:
        raise checkpoint.flaws[0]
    if not checkpoint.tensors:
        raise UsageError("holds no tensors to fingerprint", file=checkpoint.location)
    each = _fingerprint_tensors(checkpoint.source, checkpoint.tensors)
    checkpoint.source.assert_unchanged()
    whole = sum(key_factor(tensor.key) * own for tensor, own in zip(checkpoint.tensors, each, strict=True))
    return spelled(whole), [spelled(own) for own in each]


def _fingerprint_tensors(source: Source, tensors: Sequence[Tensor]) -> list[int]:
    totals = [layout_term(tensor.dtype.name, tensor.shape) for tensor in tensors]
    for index, term in each_part("fingerprinting", source, tensors, _sum_part):
        totals[index] += term
    return [total % MODULUS for total in totals]


def _sum_part(part: Part, readers: Sequence[Reader]) -> list[int]:
    # A slab is one run of the whole tensor, and so is each of its chunks.
    start = run_starts(part.box, part.grid, part.dtypes[0].itemsize)
    totals = [0] * len(part.indices)
    for [rows] in part.chunks(readers):
        totals = [total + sum_runs(row, start) for total, row in zip(totals, rows.array(), strict=True)]
        start += rows.row_bytes
    return totals
