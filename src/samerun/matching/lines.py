"""A tensor as a list of lines: its rows, its columns, or any other runs of evenly spaced elements.

Converters move lines about and keep them whole, so a map needs to say only which line goes where.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from samerun.core.boxes import Box, Shape, flat_boxes
from samerun.core.numbers import Array
from samerun.matching.weights import Weight

SHORTEST = 4
"""Shorter lines say too little to be told apart."""
_LARGEST_SUBDIVIDED = 1 << 20
_READ_WHOLE = 1 << 14
_MOST_LINES = 1 << 22


class Cut(NamedTuple):
    """Lines of `length` elements, `stride` apart in C order. They are numbered by where they start."""

    length: int
    stride: int = 1

    def start(self, line: int) -> int:
        """The position of a line's first element, in C order."""
        outer, inner = divmod(int(line), self.stride)
        return outer * self.length * self.stride + inner

    def unfold(self, array: Array) -> Array:
        """An array as a matrix with one line in each row."""
        return array.reshape(-1, self.length, self.stride).transpose(0, 2, 1).reshape(-1, self.length)

    def fold(self, lines: Array, shape: Shape) -> Array:
        """The reverse of `unfold`."""
        return lines.reshape(-1, self.stride, self.length).transpose(0, 2, 1).reshape(shape)


def rows(shape: Shape) -> Cut:
    """Lines along the last axis. The rows of a vector are its elements."""
    return Cut(shape[-1] if len(shape) > 1 else 1)


def columns(shape: Shape) -> Cut:
    """Lines along the last axis but one."""
    return Cut(shape[-2], shape[-1]) if len(shape) > 1 else Cut(1)


@functools.lru_cache(1 << 12)
def natural_cuts(shape: Shape) -> list[Cut]:
    """The cuts along one axis, and then along several that are neighbours. The likeliest come first."""
    axes = len(shape)
    single = [Cut(shape[axis], math.prod(shape[axis + 1 :])) for axis in reversed(range(axes))]
    single.sort(key=lambda cut: cut.length < 16)
    spans = [(first, end) for first, end in itertools.combinations(range(axes + 1), 2) if end - first > 1]
    merged = [Cut(math.prod(shape[first:end]), math.prod(shape[end:])) for first, end in reversed(spans)]
    return _usable([*single, *merged], shape)


@functools.lru_cache(1 << 12)
def cuts(shape: Shape) -> list[Cut]:
    """The natural cuts, and for a vector or a small tensor also those into pieces of their lines."""
    if len(shape) != 1 and not SHORTEST <= math.prod(shape) <= _LARGEST_SUBDIVIDED:
        return natural_cuts(shape)
    shortest = SHORTEST if len(shape) == 1 else 2 * SHORTEST
    pieces = []
    for cut in natural_cuts(shape):
        pieces += [Cut(length, cut.stride) for length in divisors(cut.length) if length >= shortest]
    pieces.sort(key=lambda cut: -cut.length)
    return _usable([*natural_cuts(shape), *pieces], shape)


def _usable(every: list[Cut], shape: Shape) -> list[Cut]:
    size = math.prod(shape)
    return [cut for cut in dict.fromkeys(every) if SHORTEST <= cut.length <= size <= cut.length * _MOST_LINES]


@functools.lru_cache(1 << 10)
def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def read_lines(weight: Weight, cut: Cut, lines: range, elements: range | None = None) -> Array:
    """Raw items of consecutive lines, one in each row: all their elements, or a range of them."""
    elements = range(cut.length) if elements is None else elements
    if weight.size <= max(len(lines) * len(elements), _READ_WHOLE):
        return cut.unfold(weight.read())[lines.start : lines.stop, elements.start : elements.stop]
    groups = _axis_groups(weight.shape, cut)
    if groups is None:
        return _read_unaligned(weight, cut, lines, elements)
    blocks = []
    grid = (weight.size // (cut.length * cut.stride), cut.stride)
    for (outer, inner), (outers, inners) in flat_boxes(grid, lines.start, len(lines)):
        spans = (range(outer, outer + outers), elements, range(inner, inner + inners))
        blocks.append(Cut(len(elements), inners).unfold(_read_block(weight, groups, spans)))
    return _joined(blocks, 0)


@functools.lru_cache(1 << 12)
def _axis_groups(shape: Shape, cut: Cut) -> tuple[Shape, Shape, Shape] | None:
    """The axes before the lines, along them and after them; None if the cut runs through an axis."""
    tails = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    if cut.stride not in tails or cut.length * cut.stride not in tails:
        return None
    first, end = tails.index(cut.length * cut.stride), tails.index(cut.stride)
    return shape[:first], shape[first:end], shape[end:]


def _read_block(weight: Weight, groups: tuple[Shape, Shape, Shape], spans: tuple[range, range, range]) -> Array:
    """A box of the tensor seen with three axes. Each of them stands for a group of its real axes."""
    outers, middles, inners = (list(flat_boxes(g, s.start, len(s))) for g, s in zip(groups, spans, strict=True))

    def read(outer: Box, middle: Box, inner: Box) -> Array:
        box = Box(outer.start + middle.start + inner.start, outer.shape + middle.shape + inner.shape)
        return weight.read(box).reshape(outer.volume, middle.volume, inner.volume)

    def read_across(outer: Box, middle: Box) -> Array:
        return _joined([read(outer, middle, inner) for inner in inners], 2)

    def read_down(outer: Box) -> Array:
        return _joined([read_across(outer, middle) for middle in middles], 1)

    return _joined([read_down(outer) for outer in outers], 0)


def _read_unaligned(weight: Weight, cut: Cut, lines: range, elements: range) -> Array:
    block = cut.length * cut.stride
    first, end = lines.start // cut.stride, -(-lines.stop // cut.stride)
    start, count = first * block, (end - first) * block
    if cut.stride == 1 and len(lines) == 1:
        return _read_flat(weight, start + elements.start, len(elements))[None]
    skipped = lines.start - first * cut.stride
    return cut.unfold(_read_flat(weight, start, count))[skipped : skipped + len(lines), elements.start : elements.stop]


def _read_flat(weight: Weight, start: int, count: int) -> Array:
    return _joined([weight.read(box).reshape(-1) for box in flat_boxes(weight.shape, start, count)], 0)


def _joined(arrays: list[Array], axis: int) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)
