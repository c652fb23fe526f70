"""Two tensors that are compared, and reading them side by side."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from samerun.checkpoints.options import Options
from samerun.core.boxes import Box
from samerun.core.checkpoint import Tensor
from samerun.core.numbers import Array
from samerun.core.reader import UNIT_BYTES, Reader
from samerun.core.source import Source
from samerun.kernels.compare import Comparer

_CHUNK_ITEMS = 1 << 16

comparer_for = functools.lru_cache(Comparer)


class Explanation(NamedTuple):
    cause: str
    text: str
    file: str | None = None


class Pair(NamedTuple):
    """Side 0 is A, and side 1 is B."""

    sources: tuple[Source, Source]
    tensors: tuple[Tensor, Tensor]
    options: Options

    @property
    def comparer(self) -> Comparer:
        return comparer_for(self.tensors[0].dtype, self.tensors[1].dtype, self.options.rtol, self.options.atol)

    def read(self, side: int, box: Box) -> Array:
        window = self.tensors[side].window(box)
        return Reader(self.sources[side], [window]).read(window)

    def side_chunks(self, side: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """One side, or a box of it, as small boxes in C order. Both sides are cut alike."""
        itemsize = max(tensor.dtype.itemsize for tensor in self.tensors)
        for slab in self.tensors[side].window(box).slabs(UNIT_BYTES // itemsize):
            reader = Reader(self.sources[side], [slab])
            for window in slab.slabs(_CHUNK_ITEMS):
                yield window.box, reader.read(window)

    def chunks(self, box: Box | None = None) -> Iterator[tuple[Box, Array, Array]]:
        for (part, a), (_, b) in zip(self.side_chunks(0, box), self.side_chunks(1, box), strict=True):
            yield part, a, b

    def mismatches(self, a: Array, b: Array) -> Array:
        return self.comparer.mismatches(a.reshape(-1), b.reshape(-1)).reshape(a.shape)
