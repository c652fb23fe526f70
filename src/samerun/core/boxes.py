"""The geometry of sharding: rectangular regions of a tensor."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

Shape = tuple[int, ...]


class Region(Protocol):
    @property
    def start(self) -> Shape: ...
    @property
    def shape(self) -> Shape: ...


R = TypeVar("R", bound=Region)


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def slices(self, origin: Shape) -> tuple[slice, ...]:
        """This box as an index into an array whose first element is at `origin`."""
        return tuple([slice(s - o, s - o + n) for s, n, o in zip(self.start, self.shape, origin, strict=True)])

    def flat_position(self, shape: Shape, position: int) -> int:
        """Where this box's item number `position` lies in a tensor of this shape. Both count in C order."""
        axes = zip(self.start, self.shape, c_strides(self.shape), c_strides(shape), strict=True)
        return sum((start + position // own % size) * stride for start, size, own, stride in axes)

    def __str__(self) -> str:
        return "[" + ", ".join(f"{s}:{s + n}" for s, n in zip(self.start, self.shape, strict=True)) + "]"


def intersect(a: Region, b: Region) -> Box | None:
    start, shape = [], []
    for a_start, a_size, b_start, b_size in zip(a.start, a.shape, b.start, b.shape, strict=True):
        # Calls of max and min would double the time, and this runs for every piece.
        a_end, b_end = a_start + a_size, b_start + b_size
        low = a_start if a_start > b_start else b_start
        high = a_end if a_end < b_end else b_end
        if high <= low:
            return None
        start.append(low)
        shape.append(high - low)
    return Box(tuple(start), tuple(shape))


def c_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def flat_boxes(shape: Shape, first: int, count: int) -> Iterator[Box]:
    """The boxes that make up `count` items from C-order position `first`. They come in order, each one contiguous."""
    if not shape:
        yield from [Box((), ())] * count
        return
    strides = c_strides(shape)
    while count > 0:
        start = tuple(first // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(i for i, stride in enumerate(strides) if first % stride == 0 and stride <= count)
        extent = min(count // strides[axis], shape[axis] - start[axis])
        yield Box(start, (*(1,) * axis, extent, *shape[axis + 1 :]))
        first += extent * strides[axis]
        count -= extent * strides[axis]


def slab_shape(shape: Shape, items: int) -> Shape:
    """The largest tile of at most `items` items that is contiguous in a C-order array of this shape."""
    if 0 < math.prod(shape) <= items:
        return shape
    tile = []
    for size in reversed(shape):
        tile.append(max(1, min(size, items)))
        items //= max(size, 1)
    return tuple(reversed(tile))


def tile_shape(shape: Shape, items: int, strides: Sequence[Shape | None]) -> Shape:
    """A tile of at most `items` items that lies in long runs under each of two sets of strides. None is C order."""
    orders = [sorted(range(len(shape)), key=(each or c_strides(shape)).__getitem__) for each in strides]
    tile = [1] * len(shape)
    for order in orders:
        run = 1 << (max(math.isqrt(items), 1).bit_length() - 1)
        for axis in order:
            tile[axis] = max(tile[axis], min(shape[axis], run))
            run //= shape[axis]
    for axis in orders[0]:
        tile[axis] = min(shape[axis], tile[axis] * max(items // math.prod(tile), 1))
    return tuple(tile)


def tiles(box: Box, tile: Shape, regions: Sequence[R]) -> Iterator[tuple[Box, Sequence[R]]]:
    """Cut `box` into tiles, in C order, each with the regions that touch it. Linear in the number of such touches."""
    touching: dict[Shape, list[R]] = {}
    if len(regions) > 1:
        for region in regions:
            for start in _tiles_touched(region.start, region.shape, box, tile):
                touching.setdefault(start, []).append(region)
    ends = [s + n for s, n in zip(box.start, box.shape, strict=True)]
    for start in itertools.product(*map(range, box.start, ends, tile)):
        shape = tuple(min(t, end - s) for s, t, end in zip(start, tile, ends, strict=True))
        yield Box(start, shape), touching.pop(start, ()) if len(regions) > 1 else regions


def _tiles_touched(start: Shape, shape: Shape, box: Box, tile: Shape) -> Iterator[Shape]:
    corners = []
    for first, size, origin, length, step in zip(start, shape, box.start, box.shape, tile, strict=True):
        low = first if first > origin else origin
        high = first + size if first + size < origin + length else origin + length
        corners.append(range(low - (low - origin) % step, high, step) if low < high else range(0))
    return itertools.product(*corners)


def miscovered(shape: Shape, regions: Sequence[Region]) -> Iterator[tuple[Box, int]]:
    """Each part of a tensor that is not covered exactly once, and how many regions cover it."""
    if math.prod(shape):
        yield from _sweep(shape, [region for region in regions if all(region.shape)], (), ())


def _sweep(shape: Shape, regions: list[Region], start: Shape, size: Shape) -> Iterator[tuple[Box, int]]:
    axis = len(start)
    if len(regions) == 1 and regions[0].shape[axis:] == shape[axis:]:
        return
    if axis == len(shape):
        yield Box(start, size), len(regions)
        return
    spans = [(region.start[axis], region.start[axis] + region.shape[axis]) for region in regions]
    cuts = sorted({0, shape[axis], *itertools.chain.from_iterable(spans)})
    layers: list[list[Region]] = [[] for _ in cuts[1:]]
    for region, (low, high) in zip(regions, spans, strict=True):
        for layer in range(bisect_left(cuts, low), bisect_left(cuts, high)):
            layers[layer].append(region)
    for (low, high), inside in zip(itertools.pairwise(cuts), layers, strict=True):
        yield from _sweep(shape, inside, (*start, low), (*size, high - low))
