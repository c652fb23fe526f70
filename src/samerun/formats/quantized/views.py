"""Lazy views of stored tensors, from which each scheme builds its codes, scales and zero points.

A view is plain, picklable data. Reading a box of it reads only the stored items that the box needs.
"""

import math
from typing import Protocol

import msgspec
import numpy as np

from samerun.core.boxes import Box, Shape, c_strides, flat_boxes
from samerun.core.checkpoint import Tensor
from samerun.core.numbers import Array, numbers
from samerun.core.pieces import Window
from samerun.core.reader import Reader


class View(Protocol):
    @property
    def shape(self) -> Shape: ...

    def read(self, reader: Reader, box: Box) -> Array: ...


class StoredView(msgspec.Struct, frozen=True):
    """A stored tensor's numbers, or with `raw` the bits of its items."""

    window: Window
    raw: bool = False

    @classmethod
    def of(cls, tensor: Tensor, *, raw: bool = False) -> "StoredView":
        window = tensor.window()
        return cls(window._replace(pieces=tuple(window.pieces)), raw)

    @property
    def shape(self) -> Shape:
        return self.window.box.shape

    def read(self, reader: Reader, box: Box) -> Array:
        items = reader.read(self.window._replace(box=box))
        return items if self.raw else numbers(self.window.dtype, items)


class Reshaped(msgspec.Struct, frozen=True):
    """The same items in another shape. A box that is read must be contiguous in C order."""

    inner: View
    shape: Shape

    def __post_init__(self) -> None:
        if math.prod(self.shape) != math.prod(self.inner.shape):
            raise ValueError(f"the shape {list(self.inner.shape)} should be {list(self.shape)}")

    def read(self, reader: Reader, box: Box) -> Array:
        first = sum(start * stride for start, stride in zip(box.start, c_strides(self.shape), strict=True))
        parts = [self.inner.read(reader, part).reshape(-1) for part in flat_boxes(self.inner.shape, first, box.volume)]
        return np.concatenate(parts).reshape(box.shape)


class Transposed(msgspec.Struct, frozen=True):
    """With the last two axes exchanged."""

    inner: View

    @property
    def shape(self) -> Shape:
        return _exchanged(self.inner.shape)

    def read(self, reader: Reader, box: Box) -> Array:
        return self.inner.read(reader, Box(_exchanged(box.start), _exchanged(box.shape))).swapaxes(-1, -2)


class Unpacked(msgspec.Struct, frozen=True):
    """The codes of `bits` bits that are packed along the last axis of raw words, lowest bits first."""

    words: View
    word_bytes: int
    bits: int
    length: int
    order: tuple[int, ...] = ()
    """For each place in a run of codes, where in the run it is stored."""

    def __post_init__(self) -> None:
        needed = -(-self.length * self.bits // (8 * self.word_bytes))
        if not 1 <= self.bits <= 8 or self.words.shape[-1] != needed:
            raise ValueError(f"{self.words.shape[-1]:,} words do not hold {self.length:,} codes of {self.bits} bits")

    @property
    def shape(self) -> Shape:
        return (*self.words.shape[:-1], self.length)

    def read(self, reader: Reader, box: Box) -> Array:
        word_bits = 8 * self.word_bytes
        # A run is the fewest whole words that hold a whole number of codes.
        run_codes = math.lcm(word_bits, self.bits) // self.bits
        first_run, skipped = divmod(box.start[-1], run_codes)
        first_word = first_run * run_codes * self.bits // word_bits
        word_count = -(-(skipped + box.shape[-1]) * self.bits // word_bits)
        words = self.words.read(reader, Box((*box.start[:-1], first_word), (*box.shape[:-1], word_count)))
        codes = _codes(np.ascontiguousarray(words).view("u1"), self.bits)
        if self.order:
            runs = codes.reshape(*box.shape[:-1], -1, len(self.order))
            codes = runs[..., self.order].reshape(codes.shape)
        return codes[..., skipped : skipped + box.shape[-1]]


class Repeated(msgspec.Struct, frozen=True):
    """Each item stands for a block of elements. The last block along an axis may be short."""

    inner: View
    block: Shape
    shape: Shape

    def __post_init__(self) -> None:
        blocks = tuple(-(-size // step) for size, step in zip(self.shape, self.block, strict=True))
        if blocks != self.inner.shape:
            raise ValueError(f"{list(self.inner.shape)} scales do not fit blocks of {list(self.block)}")

    def read(self, reader: Reader, box: Box) -> Array:
        axes = zip(box.start, box.shape, self.block, strict=True)
        blocks = [np.arange(start, start + size) // step for start, size, step in axes]
        start = tuple(int(along[0]) for along in blocks)
        shape = tuple(int(along[-1] - along[0]) + 1 for along in blocks)
        items = self.inner.read(reader, Box(start, shape))
        for axis, along in enumerate(blocks):
            items = items.take(along - along[0], axis)
        return items


class Grouped(msgspec.Struct, frozen=True):
    """Each column takes the item of its group, which `groups` gives."""

    inner: View
    groups: View

    @property
    def shape(self) -> Shape:
        return (*self.inner.shape[:-1], *self.groups.shape)

    def read(self, reader: Reader, box: Box) -> Array:
        every_group = Box((*box.start[:-1], 0), (*box.shape[:-1], self.inner.shape[-1]))
        groups = self.groups.read(reader, Box(box.start[-1:], box.shape[-1:]))
        return _looked_up(self.inner.read(reader, every_group).astype("f4"), groups)


class Mapped(msgspec.Struct, frozen=True):
    """The entry of a table for each code."""

    codes: View
    table: tuple[float, ...]

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    def read(self, reader: Reader, box: Box) -> Array:
        return _looked_up(np.array(self.table, "f4"), self.codes.read(reader, box))


class Combined(msgspec.Struct, frozen=True):
    """A NumPy function of two, such as `multiply`, applied to a view and to a number or a view of the same shape."""

    function: str
    left: View
    right: View | float

    def __post_init__(self) -> None:
        if not isinstance(self.right, float) and self.right.shape != self.left.shape:
            raise ValueError(f"the shapes {list(self.left.shape)} and {list(self.right.shape)} should agree")

    @property
    def shape(self) -> Shape:
        return self.left.shape

    def read(self, reader: Reader, box: Box) -> Array:
        right = self.right if isinstance(self.right, float) else self.right.read(reader, box)
        return np.asarray(getattr(np, self.function)(self.left.read(reader, box), right, dtype="f4"))


def _exchanged(sizes: Shape) -> Shape:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def _codes(octets: Array, bits: int) -> Array:
    if 8 % bits == 0:
        codes = [(octets >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return np.stack(codes, axis=-1).reshape(*octets.shape[:-1], -1)
    stream = np.unpackbits(octets, axis=-1, bitorder="little")
    whole = stream[..., : stream.shape[-1] // bits * bits].reshape(*octets.shape[:-1], -1, bits)
    return np.packbits(whole, axis=-1, bitorder="little")[..., 0]


def _looked_up(table: Array, codes: Array) -> Array:
    """Along the table's last axis. A code that lies outside it gives NaN."""
    size = table.shape[-1]
    if codes.min() >= 0 and codes.max() < size:
        return np.asarray(table.take(codes, axis=-1))
    outside = (codes < 0) | (codes >= size)
    return np.where(outside, np.float32("nan"), table.take(codes, axis=-1, mode="clip"))
