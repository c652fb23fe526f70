"""Zarr arrays, versions 2 and 3, as pieces. TensorStore would read a missing chunk as zeros."""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c

from samerun.core.boxes import Box, Shape, c_strides
from samerun.core.checkpoint import KeyPath, Tensor
from samerun.core.dtypes import DType
from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.pieces import Piece, moved
from samerun.formats.base.blobs import Blob, Wrapping, byteswap, transformed
from samerun.formats.base.fetching import preloaded
from samerun.formats.base.files import File, Folder
from samerun.formats.base.numpy_types import fortran_strides, named_dtype, typestr_dtype
from samerun.formats.base.part import Part, tensor_shape

_ABSENT = (1 << 64) - 1
_MOST_ABSENT_CHUNKS = 100_000
_MOST_PADDING = 1 << 24
_CODECS = {"zstd": "zstd", "gzip": "gzip", "bz2": "bzip2"}


class _ZarrLayout(NamedTuple):
    dtype: DType
    shape: Shape
    shard: Shape
    """What one key holds. It is a chunk, unless `indexed`."""
    chunk: Shape
    codec: str
    swap: bool
    fill: Any
    key_start: tuple[str, ...] = ()
    separator: str = "."
    fortran: bool = False
    indexed: bool = False


class Arrays:
    def __init__(
        self, part: Part, folder: Folder, blobs: dict[str, Blob], *, in_files: bool, every_chunk: bool
    ) -> None:
        """`every_chunk` says that the writer also stored the chunks that equal the fill value."""
        self._part, self._folder, self._blobs, self._every_chunk = part, folder, blobs, every_chunk
        self._in_files = in_files
        self._absent = 0
        self.used: set[str] = set()

    def tensor(self, name: str, path: KeyPath) -> Tensor:
        key = next((key for key in (f"{name}/.zarray", f"{name}/zarr.json") if key in self._blobs), None)
        if key is None:
            raise DamageError(f"the array {name} is missing", kind="missing", file=self._folder.location)
        self.used.add(key)
        header = self._blobs[key]
        with header.file.parsing(f"the Zarr metadata of {name}"):
            parse = _version2 if key.endswith(".zarray") else _version3
            layout = parse(header.open().json())
            if 0 in layout.shard + layout.chunk and all(layout.shape):
                raise ValueError("its chunks are empty")
            if math.prod(layout.chunk) > math.prod(layout.shape) + _MOST_PADDING:
                raise UnsupportedError(f"the chunks of {name} are far larger than the array")
            return Tensor(path, layout.dtype, layout.shape, list(self._pieces(name, layout, header.file)))

    def _pieces(self, name: str, layout: _ZarrLayout, header: File) -> Iterator[Piece]:
        shards, absent = {}, []
        for box in _grid(Box.whole(layout.shape), layout.shard):
            position = [str(start // size) for start, size in zip(box.start, layout.shard, strict=True)]
            key = f"{name}/{layout.separator.join([*layout.key_start, *position]) or '0'}"
            if key in self._blobs:
                self.used.add(key)
                shards[box] = self._blobs[key]
            else:
                absent.append((box, key))
                self._count_absent(name)
        for box, chunk in self._chunks(layout, shards):
            if chunk:
                yield _piece(layout, box, chunk)
            else:
                absent.append((box, f"{name}{box}"))
                self._count_absent(name)
        if absent and (self._every_chunk or layout.fill is None):
            more = f", and {len(absent) - 1:,} more of {name}" if len(absent) > 1 else ""
            file = self._folder.describe(absent[0][1]) if self._in_files else self._folder.location
            reason = f"the chunk {absent[0][1]} is missing{more}"
            self._part.flaws.append(DamageError(reason, kind="missing", file=file))
        elif absent:
            fill = Blob.holding(_fill_bytes(layout), header)
            for box, _ in absent:
                piece = fill.piece(box.shape, layout.dtype.itemsize, 0, (0,) * len(box.shape))
                yield moved(piece, box.start, layout.shape)

    def _count_absent(self, name: str) -> None:
        self._absent += 1
        if self._absent > _MOST_ABSENT_CHUNKS:
            raise self._folder.unsupported(f"over {_MOST_ABSENT_CHUNKS:,} chunks are absent, some of them of {name}")

    def _chunks(self, layout: _ZarrLayout, shards: dict[Box, Blob]) -> Iterator[tuple[Box, Blob | None]]:
        if not layout.indexed or not shards:
            yield from shards.items()
            return
        counts = tuple(whole // size for whole, size in zip(layout.shard, layout.chunk, strict=True))
        length = 16 * math.prod(counts) + 4
        files = preloaded(
            [blob.file for blob in shards.values()],
            lambda file: [file.slice(file.size - length, length).span] if file.size > length else [],
        )
        for (shard, blob), file in zip(shards.items(), files, strict=True):
            with self._part.surviving():
                data = Blob(file, blob.wrapping).open()
                index = data.read(max(data.size - length, 0), length)
                if google_crc32c.value(index[:-4]) != int.from_bytes(index[-4:], "little"):
                    raise file.damaged("a Zarr shard's index does not match its CRC-32C", 0, file.size)
                for box in _grid(shard, layout.chunk):
                    axes = zip(box.start, shard.start, layout.chunk, c_strides(counts), strict=True)
                    number = sum((start - origin) // size * stride for start, origin, size, stride in axes)
                    offset, size = struct.unpack_from("<QQ", index, 16 * number)
                    if offset == _ABSENT:
                        yield box, None
                    elif blob.wrapping:
                        yield box, Blob(blob.file, Wrapping(held=data.read(offset, size)))
                    else:
                        yield box, Blob(blob.file.slice(offset, size))


def _grid(box: Box, tile: Shape) -> Iterator[Box]:
    """The tiles of a box. They come lazily, since a damaged shape can claim more than memory holds."""
    counts = tuple(-(-size // step) if size else 0 for size, step in zip(box.shape, tile, strict=True))
    for number in range(math.prod(counts)):
        first = [number // stride % n * step for stride, n, step in zip(c_strides(counts), counts, tile, strict=True)]
        shape = tuple(min(step, size - at) for at, step, size in zip(first, tile, box.shape, strict=True))
        yield Box(tuple(map(sum, zip(box.start, first, strict=True))), shape)


def _piece(layout: _ZarrLayout, box: Box, blob: Blob) -> Piece:
    """The piece of one chunk. One at the array's edge is stored at full size."""
    itemsize = layout.dtype.itemsize
    size = math.prod(layout.chunk) * itemsize
    if layout.codec:
        held = blob.wrapping.held if blob.wrapping else b""
        blob = Blob(blob.file, Wrapping(layout.codec, size, math.prod(layout.shape) * itemsize, held))
    elif blob.size != size:
        if blob.wrapping is None and blob.file.size < size:
            raise blob.file.cut_short(size)
        raise blob.file.damaged(f"a chunk has {blob.size:,} bytes and should have {size:,}")
    strides = fortran_strides(layout.chunk) if layout.fortran else c_strides(layout.chunk)
    piece = blob.piece(box.shape, itemsize, 0, strides)
    return moved(transformed(piece, byteswap(layout.swap)), box.start, layout.shape)


def _version2(header: Any) -> _ZarrLayout:
    if header.get("filters"):
        raise UnsupportedError("a Zarr array with filters")
    dtype, swap = typestr_dtype(header["dtype"])
    chunk, codec = tensor_shape(header["chunks"]), _codec((header["compressor"] or {}).get("id"))
    layout = _ZarrLayout(dtype, tensor_shape(header["shape"]), chunk, chunk, codec, swap, header.get("fill_value"))
    return layout._replace(separator=header.get("dimension_separator", "."), fortran=header["order"] == "F")


def _version3(header: Any) -> _ZarrLayout:
    shard = chunk = tensor_shape(header["chunk_grid"]["configuration"]["chunk_shape"])
    codecs = header["codecs"]
    indexed = [codec["name"] for codec in codecs] == ["sharding_indexed"]
    if indexed:
        sharding = codecs[0]["configuration"]
        chunk, codecs = tensor_shape(sharding["chunk_shape"]), sharding["codecs"]
        checks = [codec["name"] for codec in sharding["index_codecs"]]
        if checks != ["bytes", "crc32c"] or sharding.get("index_location", "end") != "end":
            raise UnsupportedError("a Zarr shard whose index is not at its end, with a CRC-32C")
        if any(whole % size for whole, size in zip(shard, chunk, strict=True)):
            raise ValueError("its chunks do not divide its shards")
    names = [codec["name"] for codec in codecs]
    if names[:1] != ["bytes"] or len(names) > 2:
        raise UnsupportedError(f"a Zarr array with the codecs {', '.join(names)}")
    swap = codecs[0].get("configuration", {}).get("endian") == "big"
    keys = header["chunk_key_encoding"]
    default = keys["name"] == "default"
    separator = keys.get("configuration", {}).get("separator", "/" if default else ".")
    dtype, codec = named_dtype(header["data_type"]), _codec(names[1] if names[1:] else None)
    layout = _ZarrLayout(dtype, tensor_shape(header["shape"]), shard, chunk, codec, swap, header["fill_value"])
    return layout._replace(key_start=("c",) if default else (), separator=separator, indexed=indexed)


def _codec(name: str | None) -> str:
    if name is not None and name not in _CODECS:
        raise UnsupportedError(f"a Zarr array compressed with {name}")
    return _CODECS.get(name or "", "")


def _fill_bytes(layout: _ZarrLayout) -> bytes:
    if layout.fill in (0, [0, 0]) and "-" not in str(layout.fill):
        return bytes(layout.dtype.itemsize)
    raise UnsupportedError(f"a Zarr array whose absent chunks stand for {layout.fill}")
