"""Weights of 4 bits whose levels are not evenly spaced: NF4, FP4, MXFP4 and NVFP4."""

import json
import math

from samerun.formats.base.part import natural_number, tensor_shape
from samerun.formats.quantized.views import Combined, Mapped, Repeated, Reshaped, StoredView, Unpacked
from samerun.formats.quantized.weights import E2M1, PackedWeight, WeightParts, flat, on_levels, scales_in, spread


def bitsandbytes(parts: WeightParts, kind: str) -> PackedWeight:
    """Blocks run through the flattened weight. With double quantization, their scales are quantized too."""
    state = json.loads(parts.read(f".quant_state.bitsandbytes__{kind}").tobytes())
    shape = tensor_shape(state["shape"])
    count = math.prod(shape)
    tensor = parts.take("")
    high_first = tuple(place ^ 1 for place in range(2 * tensor.dtype.itemsize))
    codes = Unpacked(flat(tensor, raw=True), tensor.dtype.itemsize, 4, count, high_first)
    scales = flat(parts.take(".absmax"))
    if "nested_blocksize" in state:
        scales = Mapped(flat(parts.take(".absmax"), raw=True), tuple(parts.read(".nested_quant_map").tolist()))
        outer = Repeated(flat(parts.take(".nested_absmax")), (natural_number(state["nested_blocksize"]),), scales.shape)
        scales = Combined("add", Combined("multiply", scales, outer), float(state["nested_offset"]))
    scale = Repeated(scales, (natural_number(state["blocksize"]),), (count,))
    return PackedWeight(
        kind.upper(), tensor.path, shape, *on_levels(codes, tuple(parts.read(".quant_map").tolist()), scale)
    )


def mxfp4(parts: WeightParts, blocks_name: str, scales_name: str) -> PackedWeight | None:
    """As in gpt-oss: the last axis of the blocks holds 32 codes, which share one power of two."""
    if not parts.has(scales_name):
        return None
    blocks = parts.take(blocks_name)
    if blocks.dtype.name != "uint8" or len(blocks.shape) < 2:
        return None
    shape = (*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1] * 2)
    count = math.prod(shape)
    codes = Unpacked(flat(blocks), 1, 4, count)
    scale = Repeated(Reshaped(scales_in(parts.take(scales_name)), (count // 32,)), (32,), (count,))
    return PackedWeight("MXFP4", parts.path(""), shape, *on_levels(codes, E2M1, scale))


def packed_fp4(parts: WeightParts, name: str) -> PackedWeight:
    """As compressed-tensors and NVIDIA's Model Optimizer write NVFP4 and MXFP4."""
    tensor = parts.take(name)
    codes = Unpacked(StoredView.of(tensor, raw=True), tensor.dtype.itemsize, 4, 2 * tensor.shape[-1])
    stored = parts.take("weight_scale")
    scales = scales_in(stored)
    if parts.has("weight_global_scale"):
        scales = Combined("divide", scales, float(parts.read("weight_global_scale").item()))
    if parts.has("weight_scale_2"):
        scales = Combined("multiply", scales, float(parts.read("weight_scale_2").item()))
    scheme = "NVFP4" if stored.dtype.name == "float8_e4m3fn" else "MXFP4"
    return PackedWeight(scheme, parts.path("weight"), codes.shape, *on_levels(codes, E2M1, spread(scales, codes.shape)))
