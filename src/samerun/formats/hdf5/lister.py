"""A program that lists an HDF5 file with h5py. It runs alone, since a damaged file can crash or hang libhdf5.

It writes one JSON list a line. `["read", offset, length]` asks for those bytes of the file on standard input.
"""

import base64
import io
import json
import math
import resource
import sys
from typing import Any

import h5py
import numpy as np

MEMORY_BYTES = 1 << 30
CPU_SECONDS = 8
_MOST_ENTRIES = 200_000
_MOST_HELD_BYTES = 100_000_000
_DEEPEST = 200
_DEFLATE, _SHUFFLE = 1, 2


class _LimitError(Exception):
    """The file may be sound, but is past a limit or keeps its data elsewhere."""


class _ParentsFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position, 1 << 20)
        if length <= 0:
            return 0
        _send("read", self._position, length)
        buffer[:length] = sys.stdin.buffer.read(length)
        self._position += length
        return length


class _Listing:
    def __init__(self) -> None:
        self._entries = 0
        self._held_bytes = 0

    def visit(self, node: Any, path: list[str], above: list[Any]) -> None:
        self._count(1)
        if len(path) > _DEEPEST:
            raise _LimitError(f"its groups are nested more than {_DEEPEST} deep")
        if node in above:
            _send("link", path, f"<the object {len(above) - above.index(node)} levels up>")
            return
        attributes = {_text(name): _plain(value) for name, value in node.attrs.items()}
        if isinstance(node, h5py.Dataset):
            self._dataset(node, path, attributes)
        elif isinstance(node, h5py.Group):
            _send("group", path, attributes)
            self._members(node, path, [*above, node])

    def _members(self, group: Any, path: list[str], above: list[Any]) -> None:
        for name in group:
            link = group.get(name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise _LimitError(f"{_text(name)} is a link to another file")
            if isinstance(link, h5py.SoftLink):
                _send("link", [*path, _text(name)], f"<a link to {_text(link.path)}>")
            else:
                self.visit(group[name], [*path, _text(name)], above)

    def _dataset(self, dataset: Any, path: list[str], attributes: dict[str, Any]) -> None:
        if dataset.external or dataset.is_virtual:
            raise _LimitError(f"the data of {'.'.join(path)} lies in other files")
        if dataset.shape is None or dataset.dtype.hasobject or dataset.dtype.kind == "S":
            _send("value", path, attributes, _plain(self._held(dataset, path)))
            return
        storage = self._storage(dataset)
        if storage is None:
            storage = {"held": base64.b64encode(self._held(dataset, path).tobytes()).decode()}
        _send("tensor", path, attributes, dataset.dtype.str, dataset.shape, storage)

    def _storage(self, dataset: Any) -> dict[str, Any] | None:
        """Where the items lie, or None if it takes libhdf5 to get them."""
        as_numpy = h5py.h5t.py_create(dataset.dtype, logical=True)
        if not dataset.size or (dataset.dtype.kind in "iuf" and dataset.id.get_type() != as_numpy):
            return None
        if dataset.chunks is None:
            offset = dataset.id.get_offset()
            return None if offset is None else {"offset": offset}
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
        if filters not in ([], [_DEFLATE], [_SHUFFLE, _DEFLATE]):
            return None
        self._count(dataset.id.get_num_chunks())
        chunks: list[Any] = []
        dataset.id.chunk_iter(chunks.append)
        expected = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
        if len(chunks) != expected or any(chunk.filter_mask for chunk in chunks):
            return None
        return {
            "chunk_shape": dataset.chunks,
            "deflated": _DEFLATE in filters,
            "shuffled": _SHUFFLE in filters,
            "chunks": [[chunk.chunk_offset, chunk.byte_offset, chunk.size] for chunk in chunks],
        }

    def _held(self, dataset: Any, path: list[str]) -> Any:
        self._held_bytes += math.prod(dataset.shape or ()) * dataset.dtype.itemsize
        if self._held_bytes > _MOST_HELD_BYTES:
            reason = f"{'.'.join(path)} is stored neither plainly nor with gzip"
            raise _LimitError(f"{reason}, and such data is past the limit of 100 MB")
        return None if dataset.shape is None else dataset[...]

    def _count(self, entries: int) -> None:
        self._entries += entries
        if self._entries > _MOST_ENTRIES:
            raise _LimitError(f"it is past the limit of {_MOST_ENTRIES:,} groups, datasets and chunks")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes | str):
        return _text(value)
    return value if isinstance(value, int | float | None) else repr(value)


def _text(name: bytes | str) -> str:
    return name.decode("utf-8", "surrogateescape") if isinstance(name, bytes) else name


def _send(*record: Any) -> None:
    print(json.dumps(record), flush=True)


def main(size: int) -> None:
    for limit, most in ((resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_CPU, CPU_SECONDS)):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        with h5py.File(io.BufferedReader(_ParentsFile(size), 16 << 10), "r") as file:
            _Listing().visit(file["/"], [], [])
    except _LimitError as error:
        _send("unsupported", str(error))
    except MemoryError:
        _send("unsupported", "listing it is past the limit of 1 GB of memory")
    except Exception as error:
        _send("damaged", " ".join(str(error).split())[:200])
    else:
        _send("done")


if __name__ == "__main__":
    main(int(sys.argv[1]))
