"""Integers of a few bits, packed into int32 words, with a scale and a zero point for each group of columns."""

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Tensor
from samerun.formats.base.part import tensor_shape
from samerun.formats.quantized.views import Combined, Grouped, StoredView, Transposed, Unpacked, View
from samerun.formats.quantized.weights import CALIBRATED, PackedWeight, WeightParts, on_integers, spread

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_LIKELIEST_BITS = (4, 8, 2, 3, 5, 6, 7, 1)


def compressed_tensors(parts: WeightParts) -> PackedWeight:
    """The pack-quantized format. Codes and zero points are both offset by half their range."""
    words = _words(parts.take("weight_packed"))
    shape = tensor_shape(parts.read("weight_shape").tolist())
    bits = next((bits for bits in _LIKELIEST_BITS if -(-shape[-1] * bits // 32) == words.shape[-1]), 0)
    groups = parts.take("weight_g_idx") if parts.has("weight_g_idx") else None
    zero: View | float = 2.0 ** (bits - 1)
    if parts.has("weight_zero_point"):
        stored = parts.take("weight_zero_point")
        if stored.dtype.name == "int32":
            zeros: View = Transposed(Unpacked(Transposed(_words(stored)), 4, bits, shape[-2]))
        else:
            zeros = Combined("add", StoredView.of(stored), zero)
        zero = _by_group(zeros, shape, groups)
    scale = _by_group(StoredView.of(parts.take("weight_scale")), shape, groups)
    views = on_integers(Unpacked(words, 4, bits, shape[-1]), zero, scale, CALIBRATED)
    return PackedWeight(f"int{bits}", parts.path("weight"), shape, *views)


def gptq_or_awq(parts: WeightParts) -> PackedWeight:
    """Both store the transposed weight. GPTQ packs it along the inputs, and AWQ along the outputs."""
    words = _words(parts.take("qweight"))
    zero_words = _words(parts.take("qzeros"))
    scales = Transposed(StoredView.of(parts.take("scales")))
    groups = parts.take("g_idx") if parts.has("g_idx") else None
    outputs = scales.shape[0]
    bits = 32 * zero_words.shape[1] // outputs
    is_awq = words.shape[1] != outputs
    if is_awq:
        if bits != 4 or str(parts.settings.get("version", "gemm")).lower() != "gemm":
            raise ValueError("AWQ is decoded only in its GEMM layout of 4 bits")
        codes: View = Transposed(Unpacked(words, 4, bits, outputs, _AWQ_ORDER))
        zeros: View = Transposed(Unpacked(zero_words, 4, bits, outputs, _AWQ_ORDER))
    else:
        inputs = groups.shape[0] if groups else 32 * words.shape[0] // bits
        codes = Unpacked(Transposed(words), 4, bits, inputs)
        zeros = Transposed(Unpacked(zero_words, 4, bits, outputs))
        if _stores_zeros_less_one(parts):
            zeros = Combined("mod", Combined("add", zeros, 1.0), 2.0**bits)
    views = on_integers(
        codes, _by_group(zeros, codes.shape, groups), _by_group(scales, codes.shape, groups), CALIBRATED
    )
    scheme = "AWQ" if is_awq else "GPTQ"
    return PackedWeight(f"{scheme} int{bits}", parts.path("weight"), codes.shape, *views)


def _stores_zeros_less_one(parts: WeightParts) -> bool:
    """True unless the config says otherwise. Loaders go by it too, so a wrong config shows as an error of one step."""
    formats = [parts.settings.get(key) for key in ("checkpoint_format", "format", "packing_format")]
    return "gptq_v2" not in formats and "auto_round" not in formats


def _words(tensor: Tensor) -> View:
    if tensor.dtype.name != "int32":
        raise ValueError(f"{tensor.key} is {tensor.dtype.name}, not int32")
    return StoredView.of(tensor, raw=True)


def _by_group(items: View, shape: Shape, groups: Tensor | None) -> View:
    if groups is None:
        return spread(items, shape)
    if groups.dtype.kind != "int":
        raise ValueError(f"{groups.key} does not hold integers")
    return Grouped(items, StoredView.of(groups))
