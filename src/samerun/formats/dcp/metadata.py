"""DCP's `.metadata`: which chunks each tensor has, and where each item lies."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from samerun.core.boxes import Box, Shape
from samerun.core.checkpoint import KeyPath
from samerun.core.errors import UnsupportedError
from samerun.formats.base import limits
from samerun.formats.base.files import File
from samerun.formats.base.nodes import attributes_of, resolved
from samerun.formats.base.part import natural_number, shape_of
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS
from samerun.formats.registry import unrecognised

_HOME = "torch.distributed.checkpoint"
_SCAN_BYTES = 4 << 20
_INT = frozenset([int])
_checked = functools.lru_cache(maxsize=1 << 14)(shape_of)


class Place(NamedTuple):
    file: str
    offset: int
    length: int
    compressed: bool


class Metadata(NamedTuple):
    entries: dict[str, dict[str, Any]]
    """For each name, `properties`, `size` and `chunks`; nothing for a byte item."""
    places: Mapping[tuple[str, Shape | None], Place]
    paths: dict[str, KeyPath]
    mcore_data: Any


def read_metadata(file: File, data_bytes: int) -> Metadata:
    """`data_bytes` is the size of the data files: more of them may have more metadata."""
    if not file.head().startswith(b"\x80"):
        raise unrecognised(file, "DCP's metadata")
    steps = limits.PICKLE_STEPS + data_bytes // 4
    root = Machine(file, BUILDERS, steps=steps, records=_RECORDS, recalled=_recalled(file)).load()
    with file.parsing("DCP's metadata"):
        state = attributes_of(root.state)
        entries = {resolved(name) + "": attributes_of(e.state) for name, e in state["state_dict_metadata"].items()}
        places: dict[tuple[str, Shape | None], Place] = {
            _index(index.state): _place(p.state) for index, p in state["storage_data"].items()
        }
        paths = state.get("planner_data")
        paths = {name: _path(path) for name, path in paths.items()} if isinstance(paths, dict) else {}
    return Metadata(entries, places, paths, state.get("mcore_data"))


def chunk_box(chunk: Any) -> Box:
    return chunk.state if type(chunk.state) is Box else _box(chunk.state)


def _box(state: Any) -> Box:
    return Box(_shared(state["offsets"]), _shared(state["sizes"]))


class _Index(NamedTuple):
    name: str
    start: Shape | None


def _index(state: Any) -> _Index:
    """Here and below, the state may be parsed already. It is not when a writer has its own class for these fields."""
    if type(state) is _Index:
        return state
    offset = state.get("offset")
    return _Index(resolved(state["fqn"]) + "", None if offset is None else _shared(offset))


def _place(state: Any) -> Place:
    if type(state) is Place:
        return state
    transforms = state.get("transform_descriptors") or []
    if transforms not in ([], ["stream.zstd/1"]):
        raise UnsupportedError(f"its items are wrapped in the unknown DCP extension {transforms[0]:.80}")
    offset, length = natural_number(state["offset"]), natural_number(state["length"])
    return Place(sys.intern(state["relative_path"]), offset, length, bool(transforms))


def _shared(sizes: Any) -> Shape:
    """A million chunks have few different shapes and offsets."""
    return _checked(sizes) if type(sizes) is tuple and _INT.issuperset(map(type, sizes)) else shape_of(sizes)


def _path(path: Any) -> KeyPath:
    if type(path) is not tuple or len(path) > limits.NESTING or not {str, int}.issuperset(map(type, path)):
        return ()
    return path


def _recalled(file: File) -> set[int] | None:
    """Every memo entry that might be fetched. Keeping all would take a gigabyte for a million chunks."""
    if file.size < _SCAN_BYTES or file.read(1, 1) < b"\x04":
        return None
    import numpy as np

    recalled = set(range(256))
    for start in range(0, file.size, _SCAN_BYTES):
        data = np.frombuffer(file.read(start, min(_SCAN_BYTES + 4, file.size - start)), "u1")
        steps = np.flatnonzero(data[:-4] == ord("j"))
        recalled.update(np.unique(data[steps[:, None] + np.arange(1, 5)].view("<u4")).tolist())
    return recalled


_RECORDS = {
    f"{_HOME}.metadata.ChunkStorageMetadata": _box,
    f"{_HOME}.metadata.MetadataIndex": _index,
    f"{_HOME}.filesystem._StorageInfo": _place,
}
