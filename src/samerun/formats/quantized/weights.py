"""What a scheme makes of a packed weight, and the arithmetic that the schemes share."""

import math
from typing import Any, NamedTuple

import numpy as np

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Checkpoint, KeyPath, Tensor
from samerun.core.dtypes import DTYPES, DType
from samerun.core.numbers import Array, numbers
from samerun.core.reader import Reader
from samerun.formats.quantized.views import Combined, Mapped, Repeated, Reshaped, StoredView, View

ROUNDED = 0.5
"""The error allowed, in steps, where each element is rounded to the nearest level. A typical RMS error is 0.29."""
CALIBRATED = 0.75
"""The same where the quantizer may clip, or pass errors on to other elements. A wrong zero point gives 1."""
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

_MOST_SETTING_ITEMS = 1024


class PackedWeight(NamedTuple):
    """`values` and `allowed` hold the elements of `shape` in C order."""

    scheme: str
    path: KeyPath
    shape: Shape
    values: View
    allowed: View


class WeightParts:
    """The tensors whose keys share a start, such as `layers.0.q_proj.`. Those that are taken make up one weight."""

    def __init__(self, checkpoint: Checkpoint, by_key: dict[str, Tensor], settings: dict[str, Any], start: str) -> None:
        self.settings = settings
        """The model's quantization config, by dotted key."""
        self.taken: dict[str, Tensor] = {}
        self._checkpoint = checkpoint
        self._by_key = by_key
        self._start = start

    def has(self, name: str) -> bool:
        return self._start + name in self._by_key

    def take(self, name: str) -> Tensor:
        tensor = self._by_key[self._start + name]
        self.taken[tensor.key] = tensor
        return tensor

    def read(self, name: str) -> Array:
        """Take a small tensor of settings, such as a shape, and give its numbers, flat."""
        tensor = self.take(name)
        if math.prod(tensor.shape) > _MOST_SETTING_ITEMS:
            raise ValueError(f"{tensor.key} is too large")
        return numbers(tensor.dtype, Reader(self._checkpoint.source).read(tensor.window())).reshape(-1)

    def path(self, name: str) -> KeyPath:
        return (self._start + name,)


def on_integers(codes: View, zero: View | float, scale: View, steps: float) -> tuple[View, View]:
    """The values `(codes - zero) * scale`, and the error allowed."""
    values = Combined("multiply", Combined("subtract", codes, zero), scale)
    return values, Combined("multiply", _magnitude(scale), steps)


def on_levels(codes: View, levels: tuple[float, ...], scale: View) -> tuple[View, View]:
    """The values `levels[codes] * scale`, and the error allowed: half the way to the farther neighbouring level."""
    finite = np.unique([level for level in levels if np.isfinite(level)])
    gaps = np.diff(finite, prepend=finite[0], append=finite[-1])
    half_gaps = ROUNDED * np.maximum(gaps[:-1], gaps[1:])
    allowed = tuple(np.interp(levels, finite, half_gaps).tolist())
    values = Combined("multiply", Mapped(codes, levels), scale)
    return values, Combined("multiply", Mapped(codes, allowed), _magnitude(scale))


def levels_of(dtype: DType) -> tuple[float, ...]:
    """The number that each of a one-byte type's codes stands for."""
    return tuple(numbers(dtype, np.arange(256, dtype="u1")).astype("f8").tolist())


def scales_in(tensor: Tensor) -> View:
    """A tensor's scales. The MX formats store each as one byte: the exponent of a power of two."""
    if tensor.dtype.name == "uint8":
        return Mapped(StoredView.of(tensor), levels_of(DTYPES["float8_e8m0fnu"]))
    return StoredView.of(tensor)


def spread(scales: View, shape: Shape, block: Shape | None = None) -> View:
    """A scale or zero point for each element of a weight, from one for the whole, for each row or for each block."""
    if len(scales.shape) != len(shape):
        counts = tuple(size for size in scales.shape if size != 1)
        scales = Reshaped(scales, (*counts, *(1,) * (len(shape) - len(counts))))
    block = block or tuple(map(_block_size, shape, scales.shape))
    return Repeated(scales, block, shape)


def flat(tensor: Tensor, *, raw: bool = False) -> View:
    return Reshaped(StoredView.of(tensor, raw=raw), (tensor.nbytes // tensor.dtype.itemsize,))


def _block_size(size: int, count: int) -> int:
    """The length of each of `count` blocks: a power of two if that fits, so 192 rows in two are 128 and 64."""
    least = -(-size // count)
    power = 1 << (least - 1).bit_length()
    return power if -(-size // power) == count else least


def _magnitude(view: View) -> View:
    return Combined("copysign", view, 1.0)
