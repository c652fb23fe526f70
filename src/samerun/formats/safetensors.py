"""One safetensors file."""

import json
import math
from typing import Annotated, Any, NamedTuple

import msgspec

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import DTYPES, DType, opaque
from samerun.core.pieces import Piece
from samerun.formats.base.files import File, parse_json, require_few_fields
from samerun.formats.base.part import Part, natural_number, shape_of, tensor_shape

_NAMES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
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


_Natural = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[_Natural, _Natural]


class _Kind(NamedTuple):
    """What all the tensors of one dtype and shape share."""

    dtype: DType
    shape: Shape
    origin: Shape
    grid: Shape
    nbytes: int


_ENTRIES = msgspec.json.Decoder(dict[str, _HeaderEntry])
_METADATA_FIRST = '{"__metadata__":'
_QUOTES_IN_AN_ENTRY = 10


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
        text = file.read(8, start - 8).decode()
        metadata, entries = _parse_usual(text) or _parse_any(text)
        part.tensors = _tensors(file, start, entries)
        places = parse_json((metadata or {}).get("DCP_SHARDING_INFO", "{}"))
        if places:
            for tensor in part.tensors:
                _move(tensor, places.get(tensor.key, {}).get("saved_offsets"))
    end = 0
    for first, last in sorted([entry.data_offsets for entry in entries.values()]):
        if first != end:
            raise file.damaged("the safetensors header's tensors overlap or leave a hole", 0, start)
        end = last
    end += start
    if end > file.size:
        part.flaws.append(file.cut_short(end))
    elif end < file.size:
        part.flaws.append(file.damaged(f"{file.size - end:,} bytes follow the last tensor", end, file.size - end))
    return part


def _parse_usual(text: str) -> tuple[Any, dict[str, _HeaderEntry]] | None:
    """The metadata and the entries of a header as the safetensors library writes it, quickly. None for any other."""
    require_few_fields(text)
    try:
        metadata = None
        if text.startswith(_METADATA_FIRST):
            metadata, end = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, len(_METADATA_FIRST))
            if not text.startswith(',"', end):
                return None
            text = "{" + text[end + 1 :]
        entries = _ENTRIES.decode(text)
    except (ValueError, msgspec.DecodeError):
        return None
    # msgspec keeps the last of two fields of one name. Any field that it dropped shows as quotes to spare.
    if text.count('"') != _QUOTES_IN_AN_ENTRY * len(entries) or "__metadata__" in entries:
        return None
    return metadata, entries


def _parse_any(text: str) -> tuple[Any, dict[str, _HeaderEntry]]:
    header = parse_json(text, object_pairs_hook=_without_repeats)
    metadata, entries = header.pop("__metadata__", None), {}
    for name, entry in header.items():
        if type(entry["shape"]) is not list:
            raise TypeError(f"the shape of {name} is not a list")
        first, end = map(natural_number, entry["data_offsets"])
        entries[name] = _HeaderEntry(entry["dtype"], tensor_shape(entry["shape"]), (first, end))
    return metadata, entries


def _tensors(file: File, start: int, entries: dict[str, _HeaderEntry]) -> list[Tensor]:
    kinds: dict[tuple[str, Shape], _Kind] = {}
    tensors, file_name, base = [], file.name, file.offset + start
    for name, entry in entries.items():
        kind = kinds.get((entry.dtype, entry.shape))
        if kind is None:
            kind = kinds[entry.dtype, entry.shape] = _kind(file, name, entry)
        dtype, shape, origin, grid, nbytes = kind
        first, end = entry.data_offsets
        if end - first != nbytes:
            raise _misfit(name, entry)
        tensors.append(Tensor((name,), dtype, shape, (Piece(origin, grid, file_name, base + first, nbytes),)))
    return tensors


def _kind(file: File, name: str, entry: _HeaderEntry) -> _Kind:
    if entry.dtype not in _DTYPES:
        raise file.unsupported(f"{name} has the unknown dtype {entry.dtype!s:.40}")
    dtype, shape = _DTYPES[entry.dtype], tensor_shape(entry.shape)
    # The header counts 4-bit elements, where PyTorch counts their pairs.
    packed = 2 if entry.dtype == "F4" else dtype.block
    grid = (*shape[:-1], shape[-1] // packed) if packed > 1 else shape
    if math.prod(grid) * packed != math.prod(shape):
        raise _misfit(name, entry)
    return _Kind(dtype, grid if dtype.block == 1 else shape, (0,) * len(shape), grid, math.prod(grid) * dtype.itemsize)


def _misfit(name: str, entry: _HeaderEntry) -> ValueError:
    first, end = entry.data_offsets
    return ValueError(f"{name} has {end - first:,} bytes, which do not fit its shape {list(entry.shape)}")


def _move(tensor: Tensor, place: Any) -> None:
    """Move the tensor's piece to this place, and grow the tensor just enough to hold it."""
    [piece] = tensor.pieces
    origin = shape_of(place) if place else piece.start
    if len(origin) != len(piece.shape):
        raise ValueError(f"the offsets of {tensor.key} do not fit its shape")
    if any(origin):
        tensor.shape = tensor_shape(first + size for first, size in zip(origin, piece.shape, strict=True))
        tensor.pieces = [msgspec.structs.replace(piece, start=origin)]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("it has a name twice")
    return entries
