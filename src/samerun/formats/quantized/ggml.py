"""GGUF's block types, which the gguf package decodes."""

import msgspec
import numpy as np

from samerun.core.boxes import Box, Shape
from samerun.core.checkpoint import Tensor
from samerun.core.errors import UnsupportedError, missing_extra
from samerun.core.numbers import Array
from samerun.core.reader import Reader
from samerun.formats.quantized.views import StoredView
from samerun.formats.quantized.weights import ROUNDED, PackedWeight

# How many elements share a scale, and how many steps lie between zero and the largest of them.
# Where levels are not evenly spaced, the count is that of even steps with the same error.
_STEPS = {
    "q4_0": (32, 8), "q4_1": (32, 7.5), "q5_0": (32, 16), "q5_1": (32, 15.5), "q8_0": (32, 127),
    "q2_k": (16, 1.5), "q3_k": (16, 3.5), "q4_k": (32, 7.5), "q5_k": (32, 15.5), "q6_k": (16, 31),
    "iq4_nl": (32, 8), "iq4_xs": (32, 8), "iq3_s": (32, 4), "iq3_xxs": (32, 3), "iq2_s": (16, 2), "iq2_xs": (16, 1.7),
    "iq2_xxs": (32, 1.7), "iq1_m": (16, 0.8), "iq1_s": (32, 0.8), "tq1_0": (256, 1), "tq2_0": (256, 1),
    "mxfp4": (32, 5), "nvfp4": (16, 6),
}  # fmt: skip


def ggml_weight(tensor: Tensor) -> PackedWeight:
    """Raises UnsupportedError for a type with no decoder, and UsageError without the gguf package."""
    try:
        import gguf
    except ImportError:
        raise missing_extra("gguf", "Decoding GGUF's blocks") from None
    scheme = tensor.dtype.name.upper()
    if tensor.dtype.name not in _STEPS or not hasattr(gguf.quants, scheme):
        raise UnsupportedError(f"there is no decoder for {tensor.dtype.name}")
    values = _Values(StoredView.of(tensor, raw=True), tensor.shape)
    return PackedWeight(scheme, tensor.path, tensor.shape, values, _Allowed(values))


class _Values(msgspec.Struct, frozen=True):
    blocks: StoredView
    shape: Shape

    def read(self, reader: Reader, box: Box) -> Array:
        values, columns = self.whole_blocks(reader, box)
        return values[..., columns]

    def whole_blocks(self, reader: Reader, box: Box) -> tuple[Array, slice]:
        """The values of all blocks that the box touches, and which of their columns are the box's."""
        import gguf

        dtype = self.blocks.window.dtype
        first, skipped = divmod(box.start[-1], dtype.block)
        count = -(-(skipped + box.shape[-1]) // dtype.block)
        blocks = self.blocks.read(reader, Box((*box.start[:-1], first), (*box.shape[:-1], count)))
        # As one long row: the package works through 16 rows at a time.
        values = gguf.dequantize(blocks.reshape(1, -1).view("u1"), gguf.GGMLQuantizationType[dtype.name.upper()])
        return values.reshape(*box.shape[:-1], -1), slice(skipped, skipped + box.shape[-1])


class _Allowed(msgspec.Struct, frozen=True):
    values: _Values

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def read(self, reader: Reader, box: Box) -> Array:
        values, columns = self.values.whole_blocks(reader, box)
        group, steps = _STEPS[self.values.blocks.window.dtype.name]
        largest = np.abs(values).reshape(-1, group).max(axis=1)
        return np.repeat(largest * (ROUNDED / steps), group).reshape(values.shape)[..., columns]
