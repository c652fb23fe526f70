"""Two tensors that are compared, and reading them side by side."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from samerun.checkpoints.options import Options
from samerun.core.boxes import Box, slab_shape, tiles
from samerun.core.checkpoint import Tensor
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array
from samerun.core.reader import LARGEST_CHUNK_BYTES, UNIT_BYTES, Reader
from samerun.core.source import Source
from samerun.kernels.compare import Comparer

_CHUNK_ITEMS = 1 << 16

Sources = tuple[Source, Source]

comparer_for = functools.lru_cache(Comparer)


class Explanation(NamedTuple):
    cause: str
    text: str
    file: str | None = None
    cast: str | None = None
    """If the text names a cast: the words for that alone."""


class TensorPair(msgspec.Struct, frozen=True, gc=False):
    """Side 0 is A, and side 1 is B."""

    sources: Sources
    tensors: tuple[Tensor, ...]
    options: Options
    comparer: Comparer
    held: tuple[memoryview, memoryview] | None = None
    """All of each side's bytes, if they are in memory already."""

    @classmethod
    def of(cls, sources: Sources, a: Tensor, b: Tensor, options: Options) -> "TensorPair":
        return cls(sources, (a, b), options, comparer_for(a.dtype, b.dtype, options.rtol, options.atol))

    def read(self, side: int, box: Box) -> Array:
        tensor = self.tensors[side]
        if self.held:
            index: tuple[Any, ...] = (*box.slices((0,) * len(box.start)), ...)
            return np.array(np.frombuffer(self.held[side], tensor.dtype.bits).reshape(tensor.grid)[index])
        window = tensor.window(box)
        return Reader(self.sources[side], [window]).read(window)

    def side_chunks(self, side: int, box: Box | None = None) -> Iterator[tuple[Box, Array]]:
        """One side, or a box of it, as small boxes in C order. Both sides are cut alike."""
        if self.held:
            box = box or Box.whole(self.tensors[side].grid)
            yield box, self.read(side, box)
            return
        itemsize = max(tensor.dtype.itemsize for tensor in self.tensors)
        for slab in self.tensors[side].window(box).slabs(UNIT_BYTES // itemsize):
            reader = Reader(self.sources[side], [slab])
            for window in slab.slabs(LARGEST_CHUNK_BYTES // itemsize):
                items = reader.read(window)
                for part, _ in tiles(window.box, slab_shape(window.box.shape, _CHUNK_ITEMS), ()):
                    index: tuple[Any, ...] = (*part.slices(window.box.start), ...)
                    yield part, items[index]

    def chunks(self, box: Box | None = None) -> Iterator[tuple[Box, Array, Array]]:
        for (part, a), (_, b) in zip(self.side_chunks(0, box), self.side_chunks(1, box), strict=True):
            yield part, a, b

    def mismatches(self, a: Array, b: Array) -> Array:
        return self.comparer.mismatches(a.reshape(-1), b.reshape(-1)).reshape(a.shape)
