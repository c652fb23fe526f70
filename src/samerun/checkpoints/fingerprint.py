"""One fingerprint of a set of tensors, whatever their format or sharding. docs/fingerprint.md defines it.

Every step is a sum modulo 2**64, so that work units and ranks can each take a part.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Checkpoint, Tensor
from samerun.core.errors import UsageError
from samerun.core.pieces import Window
from samerun.core.progress import progress
from samerun.core.reader import UNIT_BYTES, Reader, units
from samerun.core.source import Source
from samerun.core.work import run_units
from samerun.kernels.fingerprint import MODULUS, run_starts, sum_runs

VERSION = 1


class _Slab(NamedTuple):
    tensor: int
    grid: Shape
    window: Window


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
    work = units(_slabs(tensors), lambda slab: [slab.window])
    with progress("fingerprinting", sum(tensor.nbytes for tensor in tensors)) as advance:
        for unit, sums in run_units(lambda unit: _sum_unit(source, unit), work, threads=source.readers):
            for slab, part in zip(unit, sums, strict=True):
                totals[slab.tensor] += part
                advance(slab.window.nbytes)
    return [total % MODULUS for total in totals]


def _slabs(tensors: Sequence[Tensor]) -> Iterator[_Slab]:
    for index, tensor in enumerate(tensors):
        for window in tensor.window().slabs(UNIT_BYTES // tensor.dtype.itemsize) if tensor.nbytes else ():
            yield _Slab(index, tensor.grid, window)


def _sum_unit(source: Source, unit: list[_Slab]) -> list[int]:
    reader = Reader(source, (slab.window for slab in unit))
    return [_sum_slab(reader, slab) for slab in unit]


def _sum_slab(reader: Reader, slab: _Slab) -> int:
    window, itemsize = slab.window, slab.window.dtype.itemsize
    # A slab is one run of the whole tensor, and so is each of its chunks.
    total, start = 0, run_starts(window.box, slab.grid, itemsize)
    for chunk in reader.chunks(window):
        total += sum_runs(chunk, start)
        start += chunk.nbytes
    return total
