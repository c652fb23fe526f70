"""DCP's `.metadata`: which chunks each tensor has, and where each item lies."""

from typing import Any, NamedTuple

import numpy as np

from samerun.core.boxes import Shape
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


class Place(NamedTuple):
    file: str
    offset: int
    length: int
    compressed: bool


class Metadata(NamedTuple):
    entries: dict[str, dict[str, Any]]
    """For each name, `properties`, `size` and `chunks`; nothing for a byte item."""
    places: dict[tuple[str, Shape | None], Place]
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
        places = {
            _settled(index.state, _index): _settled(p.state, _place) for index, p in state["storage_data"].items()
        }
        paths = state.get("planner_data")
        paths = {name: _path(path) for name, path in paths.items()} if isinstance(paths, dict) else {}
    return Metadata(entries, places, paths, state.get("mcore_data"))


def chunk_box(chunk: Any) -> tuple[Shape, Shape]:
    return _settled(chunk.state, _box)  # type: ignore[no-any-return]


def _settled(state: Any, record: Any) -> Any:
    """Other writers have classes of their own, with the same fields."""
    return state.kept if type(state) is _Kept else record(state).kept


class _Kept(NamedTuple):
    kept: Any


def _box(state: Any) -> _Kept:
    return _Kept((shape_of(state["offsets"]), shape_of(state["sizes"])))


def _index(state: Any) -> _Kept:
    offset = state.get("offset")
    return _Kept((resolved(state["fqn"]) + "", None if offset is None else shape_of(offset)))


def _place(state: Any) -> _Kept:
    transforms = state.get("transform_descriptors") or []
    if transforms not in ([], ["stream.zstd/1"]):
        raise UnsupportedError(f"its items are wrapped in the unknown DCP extension {transforms[0]:.80}")
    offset, length = natural_number(state["offset"]), natural_number(state["length"])
    return _Kept(Place(state["relative_path"] + "", offset, length, bool(transforms)))


def _path(path: Any) -> KeyPath:
    if type(path) is not tuple or len(path) > limits.NESTING or not {str, int}.issuperset(map(type, path)):
        return ()
    return path


def _recalled(file: File) -> set[int] | None:
    """Every memo entry that might be fetched. Keeping all would take a gigabyte for a million chunks."""
    if file.size < _SCAN_BYTES or file.read(1, 1) < b"\x04":
        return None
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
