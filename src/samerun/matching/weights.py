"""The tensors of one side, as the numbers that they stand for: decoded, and with any adapter merged."""

import math
from dataclasses import dataclass, field

import numpy as np

from samerun.core.boxes import Box, Shape
from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import DTYPES, DType
from samerun.core.numbers import Array, numbers
from samerun.core.reader import Reader
from samerun.core.source import Source

FLOAT32 = DTYPES["float32"]


@dataclass(eq=False)
class Weight:
    """A tensor as it is stored, or decoded if it is quantized."""

    key: str
    tensor: Tensor
    source: Source
    stored: tuple[str, ...]
    """The keys in the checkpoint that it is made of."""
    scheme: str | None = None
    """How it is quantized."""
    allowed: "Weight | None" = None
    """If it is quantized: the RMS error that the format allows at each element."""
    shape: Shape = field(init=False)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.shape = self.tensor.grid
        self.size = math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def is_computed(self) -> bool:
        """True if arithmetic made the numbers, so that another program may round them otherwise."""
        return self.scheme is not None

    @property
    def slack(self) -> float:
        """How far that arithmetic may be off, beyond the rounding of its result."""
        return 0.0

    def read(self, box: Box | None = None) -> Array:
        """The raw items of a box, or of the whole tensor."""
        window = self.tensor.window(box)
        return Reader(self.source, [window]).read(window)

    def numbers(self, box: Box | None = None) -> Array:
        return as_numbers(self.dtype, self.read(box))


@dataclass(eq=False, kw_only=True)
class ComputedWeight(Weight):
    """Float32 numbers that are made from those of `base` as they are read."""

    base: Weight

    @property
    def dtype(self) -> DType:
        return FLOAT32

    @property
    def is_computed(self) -> bool:
        return True


Weights = dict[str, Weight]


def as_numbers(dtype: DType, items: Array) -> Array:
    """Raw items as float32 where that holds them exactly, else as float64. Other kinds count as a sum of bytes."""
    if dtype.kind in ("complex", "opaque"):
        return np.asarray(np.ascontiguousarray(items).view("u1").reshape(*items.shape, -1).sum(-1, dtype="f8"))
    is_narrow = dtype.itemsize <= (4 if dtype.kind == "float" else 2)
    with np.errstate(invalid="ignore"):
        return numbers(dtype, items).astype("f4" if is_narrow else "f8", copy=False)
