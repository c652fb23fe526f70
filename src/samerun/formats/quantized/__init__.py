"""Quantized weights as ordinary float32 tensors, which are decoded as they are read."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from samerun.core.boxes import Shape, flat_boxes
from samerun.core.checkpoint import Checkpoint, KeyPath, Tensor
from samerun.core.dtypes import DTYPES, DType
from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.pieces import Piece, whole_piece
from samerun.core.reader import Reader
from samerun.core.source import Range, Source
from samerun.formats.base.files import MALFORMED, explain
from samerun.formats.quantized import four_bit, packed, scaled
from samerun.formats.quantized.ggml import ggml_weight
from samerun.formats.quantized.views import View
from samerun.formats.quantized.weights import PackedWeight, WeightParts
from samerun.storage.expanded import Derived

_ELEMENTS_AT_ONCE = 1 << 18
_SETTING = re.compile(r"(?:.*\.)?quantiz(?:ation|e)_config\.(.*)")
_ACTIVATION_SCALE = re.compile(r"(.*\.)((input|output)_(scale|global_scale|zero_point)|activation_scale)")
_CACHE_SCALE = re.compile(r"(.*\.)([kv])_scale")


class Quantized(NamedTuple):
    scheme: str
    parts: tuple[str, ...]
    """The stored keys that the weight is made from. The first holds its codes."""
    allowed: Tensor
    """For each element, the root mean square error that its block's step allows."""


class Decoded(NamedTuple):
    checkpoint: Checkpoint
    """Each packed weight is one float32 tensor in it, and its scales and zero points are gone."""
    weights: dict[str, Quantized]
    undecoded: dict[str, str]
    """The keys of packed tensors that stay as they are stored, each with the reason."""
    activation_scales: list[str]
    """Keys that were left out. They come from calibration, so no weight can vouch for them."""


def _weight_packed(parts: WeightParts) -> PackedWeight:
    is_fp4 = parts.take("weight_packed").dtype.name == "uint8"
    return four_bit.packed_fp4(parts, "weight_packed") if is_fp4 else packed.compressed_tensors(parts)


# The end of a key by which a writer marks its scheme. What is read must still have the scheme's dtypes and shapes.
_SCHEMES: dict[str, Callable[[WeightParts], PackedWeight | None]] = {
    "weight_packed": _weight_packed,
    "qweight": packed.gptq_or_awq,
    ".quant_state.bitsandbytes__nf4": functools.partial(four_bit.bitsandbytes, kind="nf4"),
    ".quant_state.bitsandbytes__fp4": functools.partial(four_bit.bitsandbytes, kind="fp4"),
    "SCB": scaled.llm_int8,
    "_blocks": functools.partial(four_bit.mxfp4, blocks_name="_blocks", scales_name="_scales"),
    ".blocks": functools.partial(four_bit.mxfp4, blocks_name=".blocks", scales_name=".scales"),
    "weight_scale_2": functools.partial(four_bit.packed_fp4, name="weight"),
    "_quantized": scaled.onnx_runtime,
    "_scale_inv": functools.partial(scaled.weight_with_scale, name="", scale_name="_scale_inv"),
    "_scale": functools.partial(scaled.weight_with_scale, name="", scale_name="_scale"),
    ".scale": functools.partial(scaled.weight_with_scale, name=".weight", scale_name=".scale"),
}


def decode(checkpoint: Checkpoint) -> Decoded:
    """Find the quantized weights. Nothing is read but small tensors of settings."""
    by_key = {tensor.key: tensor for tensor in checkpoint.tensors}
    settings = _settings(checkpoint)
    decoded = Decoded(checkpoint, {}, {}, [])
    replaced: dict[Tensor, list[Tensor]] = {}
    for key, tensor in by_key.items():
        if tensor.dtype.kind != "opaque" and not key.endswith(tuple(_SCHEMES)):
            continue
        suffix = next((suffix for suffix in _SCHEMES if key.endswith(suffix)), "")
        parts = WeightParts(checkpoint, by_key, settings, key.removesuffix(suffix))
        try:
            weight = _weight(parts, suffix)
        except (UnsupportedError, UsageError, DamageError, *MALFORMED) as error:
            decoded.undecoded.update(dict.fromkeys([key, *parts.taken], explain(error)))
            continue
        if weight and not any(part in replaced for part in parts.taken.values()):
            codes, *others = sorted(parts.taken.values(), key=lambda part: part.nbytes, reverse=True)
            values = _tensor(weight.path, weight.shape, weight.values, codes)
            allowed = _tensor(weight.path, weight.shape, weight.allowed, codes)
            keys = tuple(part.key for part in (codes, *others))
            decoded.weights[values.key] = Quantized(weight.scheme, keys, allowed)
            replaced |= {codes: [values]} | {other: [] for other in others}
    if not replaced:
        return decoded
    tensors = []
    for tensor in checkpoint.tensors:
        if tensor in replaced:
            tensors += replaced[tensor]
            decoded.undecoded.pop(tensor.key, None)
        elif _weight_served(tensor.key) in decoded.weights:
            decoded.activation_scales.append(tensor.key)
        else:
            tensors.append(tensor)
    return decoded._replace(checkpoint=dataclasses.replace(checkpoint, tensors=tensors))


def _weight_served(key: str) -> str | None:
    """The key of the weight whose inputs or outputs this would be a scale of."""
    if match := _ACTIVATION_SCALE.fullmatch(key):
        return f"{match[1]}weight"
    if match := _CACHE_SCALE.fullmatch(key):
        return f"{match[1]}{match[2]}_proj.weight"
    return None


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    matches = [(_SETTING.fullmatch(value.key), value.value) for value in checkpoint.values]
    return {match[1]: value for match, value in matches if match}


def _weight(parts: WeightParts, suffix: str) -> PackedWeight | None:
    weight = _SCHEMES[suffix](parts) if suffix else ggml_weight(parts.take(""))
    if weight and not math.prod(weight.shape) == math.prod(weight.values.shape) == math.prod(weight.allowed.shape):
        raise ValueError(f"its codes do not fit the shape {list(weight.shape)}")
    return weight


def _tensor(path: KeyPath, shape: Shape, view: View, stored: Tensor) -> Tensor:
    if not math.prod(shape):
        return Tensor(path, DTYPES["float32"], shape, [])
    # The range is that of the codes, so that remote storage fetches them ahead.
    first = stored.pieces[0]
    piece = Piece((0,) * len(shape), shape, first.file, first.offset, first.length, encoding=_Decoding(view))
    return Tensor(path, DTYPES["float32"], shape, [piece])


class _Decoding(msgspec.Struct, frozen=True):
    view: View

    def open(self, source: Source, piece: Piece, dtype: DType) -> tuple[Source, Piece]:
        plain = whole_piece(piece.shape, dtype.itemsize, "", 0)
        span = Range(piece.file, piece.offset, piece.length)
        return _DecodedStore(source, span, plain.length, self.view), plain


class _DecodedStore(Derived):
    def __init__(self, source: Source, span: Range, size: int, view: View) -> None:
        super().__init__(source, span, size)
        self._reader = Reader(source)
        self._view = view

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        out = np.frombuffer(buffer, "f4")
        first = offset // out.itemsize
        done = 0
        while done < len(out):
            for box in flat_boxes(self._view.shape, first + done, min(len(out) - done, _ELEMENTS_AT_ONCE)):
                with np.errstate(all="ignore"):
                    out[done : done + box.volume] = self._view.read(self._reader, box).reshape(-1)
                done += box.volume
