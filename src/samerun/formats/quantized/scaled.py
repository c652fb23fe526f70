"""Weights stored as float8 or int8, element by element, with their scales beside them."""

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import FLOAT8
from samerun.formats.base.part import natural_number
from samerun.formats.quantized.views import Combined, Reshaped, StoredView, View
from samerun.formats.quantized.weights import (
    CALIBRATED,
    ROUNDED,
    PackedWeight,
    WeightParts,
    levels_of,
    on_integers,
    on_levels,
    scales_in,
    spread,
)


def weight_with_scale(parts: WeightParts, name: str, scale_name: str) -> PackedWeight | None:
    """Transformers' and DeepSeek's FP8, and compressed-tensors' float-quantized and int-quantized."""
    if not parts.has(name):
        return None
    tensor = parts.take(name)
    if tensor.dtype.name != "int8" and tensor.dtype.name not in FLOAT8:
        return None
    scales = scales_in(parts.take(scale_name))
    block = _configured_block(parts, tensor, scales)
    scale = spread(scales, tensor.shape, block)
    if tensor.dtype.name in FLOAT8:
        views = on_levels(StoredView.of(tensor, raw=True), levels_of(tensor.dtype), scale)
        return PackedWeight("FP8", tensor.path, tensor.shape, *views)
    zero: View | float = 0.0
    if parts.has(f"{name}_zero_point"):
        zero = spread(StoredView.of(parts.take(f"{name}_zero_point")), tensor.shape, block)
    return PackedWeight("int8", tensor.path, tensor.shape, *on_integers(StoredView.of(tensor), zero, scale, CALIBRATED))


def llm_int8(parts: WeightParts) -> PackedWeight:
    """bitsandbytes keeps each row's largest magnitude."""
    tensor = parts.take("weight")
    if parts.has("weight_format") and parts.read("weight_format").any():
        raise ValueError("its tiles are laid out for one kind of GPU")
    scale = Combined("divide", spread(StoredView.of(parts.take("SCB")), tensor.shape), 127.0)
    return PackedWeight("LLM.int8", tensor.path, tensor.shape, *on_integers(StoredView.of(tensor), 0.0, scale, ROUNDED))


def onnx_runtime(parts: WeightParts) -> PackedWeight | None:
    """ONNX Runtime's quantizer has one scale, or one for each output channel."""
    if not parts.has("_scale") or not parts.has("_zero_point"):
        return None
    tensor = parts.take("_quantized")
    scale = _by_channel(StoredView.of(parts.take("_scale")), tensor.shape)
    zero = _by_channel(StoredView.of(parts.take("_zero_point")), tensor.shape)
    views = on_integers(StoredView.of(tensor), zero, scale, ROUNDED)
    return PackedWeight(tensor.dtype.name, parts.path(""), tensor.shape, *views)


def _by_channel(scales: View, shape: Shape) -> View:
    """A MatMul's output channels are its last axis, and a convolution's are its first."""
    if len(shape) == 2 and scales.shape == shape[1:]:
        scales = Reshaped(scales, (1, shape[1]))
    return spread(scales, shape)


def _configured_block(parts: WeightParts, tensor: Tensor, scales: View) -> Shape | None:
    sizes = parts.settings.get("weight_block_size.0"), parts.settings.get("weight_block_size.1")
    if len(scales.shape) != len(tensor.shape) or not (isinstance(sizes[0], int) and isinstance(sizes[1], int)):
        return None
    leading = (1,) * (len(tensor.shape) - 2)
    return (*leading, natural_number(sizes[0]), natural_number(sizes[1]))
