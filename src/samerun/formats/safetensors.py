"""One safetensors file."""

import math
from typing import Any

from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import DTYPES, DType, opaque
from samerun.core.pieces import Piece
from samerun.formats.base.files import File, parse_json
from samerun.formats.base.part import Part, natural_number, shape_of, tensor_shape

_NAMES = {
    **{f"{short}{bits}": f"{long}{bits}" for short, long in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_DTYPES: dict[str, DType] = {short: DTYPES[name] for short, name in _NAMES.items()} | {
    "F6_E2M3": opaque("float6_e2m3", 3, block=4),
    "F6_E3M2": opaque("float6_e3m2", 3, block=4),
}


def describe(file: File) -> Part:
    part = describe_as_stored(file)
    if part.tensors and all(tensor.key.startswith(("gASV", "gAWV")) for tensor in part.tensors):
        from samerun.formats.layouts.olmo_core import decode_names

        return decode_names(part, file)
    return part


def describe_as_stored(file: File) -> Part:
    """In a file from DCP's Hugging Face writer, a tensor's one piece may start past its origin."""
    part = Part("safetensors")
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    with file.parsing("the safetensors header"):
        header = parse_json(file.read(8, start - 8).decode(), object_pairs_hook=_without_repeats)
        metadata = header.pop("__metadata__", None) or {}
        places = parse_json(metadata.get("DCP_SHARDING_INFO", "{}"))
        for name, entry in header.items():
            part.tensors.append(_tensor(file, start, name, entry, places.get(name, {}).get("saved_offsets")))
    end = file.offset + start
    for piece in sorted((tensor.pieces[0] for tensor in part.tensors), key=lambda piece: (piece.offset, piece.length)):
        if piece.offset != end:
            raise file.damaged("the safetensors header's tensors overlap or leave a hole", 0, start)
        end += piece.length
    end -= file.offset
    if end > file.size:
        part.flaws.append(file.cut_short(end))
    elif end < file.size:
        part.flaws.append(file.damaged(f"{file.size - end:,} bytes follow the last tensor", end, file.size - end))
    return part


def _tensor(file: File, start: int, name: str, entry: Any, place: Any) -> Tensor:
    if entry["dtype"] not in _DTYPES:
        raise file.unsupported(f"{name} has the unknown dtype {entry['dtype']!s:.40}")
    if type(entry["shape"]) is not list:
        raise TypeError(f"the shape of {name} is not a list")
    dtype, shape = _DTYPES[entry["dtype"]], tensor_shape(entry["shape"])
    first, end = map(natural_number, entry["data_offsets"])
    # The header counts 4-bit elements, where PyTorch counts their pairs.
    packed = 2 if entry["dtype"] == "F4" else dtype.block
    grid = (*shape[:-1], shape[-1] // packed) if packed > 1 else shape
    if math.prod(grid) * dtype.itemsize != end - first or math.prod(grid) * packed != math.prod(shape):
        raise ValueError(f"{name} has {end - first:,} bytes, which do not fit its shape {list(shape)}")
    origin = shape_of(place) if place else (0,) * len(shape)
    piece = Piece(origin, grid, file.name, file.offset + start + first, end - first)
    if any(origin):
        shape = grid = tensor_shape(a + b for a, b in zip(origin, grid, strict=True))
    elif len(origin) != len(grid):
        raise ValueError(f"the offsets of {name} do not fit its shape")
    return Tensor((name,), dtype, grid if dtype.block == 1 else shape, [piece])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("it has a name twice")
    return entries
