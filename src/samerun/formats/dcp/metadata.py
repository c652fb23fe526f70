"""DCP's `.metadata`: which chunks each tensor has, and where each item lies."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from samerun.core.boxes import Shape
from samerun.core.checkpoint import KeyPath
from samerun.core.errors import UnsupportedError
from samerun.core.lazy_numpy import np
from samerun.formats.base import limits
from samerun.formats.base.files import File
from samerun.formats.base.nodes import attributes_of, resolved
from samerun.formats.base.part import natural_number, shape_of, text_of
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS
from samerun.formats.registry import unrecognised

_HOME = "torch.distributed.checkpoint"
_SCAN_BYTES = 4 << 20
_CHUNK = ("offsets", "sizes")
_INDEX = ("fqn", "offset")
_PLACE = ("relative_path", "offset", "length", "transform_descriptors")
_RECORDS = {
    f"{_HOME}.metadata.ChunkStorageMetadata": _CHUNK,
    f"{_HOME}.metadata.MetadataIndex": _INDEX,
    f"{_HOME}.filesystem._StorageInfo": _PLACE,
}

Place = tuple[str, int, int, object]
"""An item's file, offset and length, and a value that is true if it is compressed."""


class Metadata(NamedTuple):
    entries: dict[str, dict[str, Any]]
    """For each name, `properties`, `size` and `chunks`; nothing for a byte item."""
    places: Mapping[tuple[str, Shape | None], Place]
    """By name, and for a chunk its start."""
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
        stored = state.pop("storage_data")
        indices, places = _indices(stored.keys()), _places(stored.values())
        stored.clear()  # A million entries take as much memory as all else.
        paths = state.get("planner_data")
        paths = {name: _path(path) for name, path in paths.items()} if isinstance(paths, dict) else {}
        return Metadata(entries, dict(zip(indices, places, strict=True)), paths, state.get("mcore_data"))


def chunk_boxes(chunks: Iterable[Any]) -> tuple[tuple[Shape, Shape], ...]:
    """The start and the shape of each of an entry's chunks, once each."""
    boxes = _records(chunks, _CHUNK)
    if not _are_shapes(list(chain.from_iterable(boxes))):
        boxes = [(shape_of(start), shape_of(shape)) for start, shape in boxes]
    return tuple(dict.fromkeys(boxes))


def _records(objects: Iterable[Any], fields: tuple[str, ...]) -> list[Any]:
    """These fields of each object. They are tuples already, unless a writer has a class of its own for them."""
    states = [each.state for each in objects]
    return [state if type(state) is tuple else tuple(map(state.get, fields)) for state in states]


def _indices(objects: Iterable[Any]) -> list[tuple[str, Shape | None]]:
    indices = _records(objects, _INDEX)
    starts = [start for _, start in indices if start is not None]
    if _all_are(str, [name for name, _ in indices]) and _are_shapes(starts):
        return indices
    return [(text_of(resolved(name)), None if start is None else shape_of(start)) for name, start in indices]


def _places(objects: Iterable[Any]) -> list[Place]:
    places = _records(objects, _PLACE)
    if not _all_are(str, [file for file, _, _, _ in places]):
        raise TypeError("a file's name is not text")
    _require_natural([place[1] for place in places])
    _require_natural([place[2] for place in places])
    for transforms in [place[3] for place in places if place[3]]:
        if transforms != ["stream.zstd/1"]:
            raise UnsupportedError(f"its items are wrapped in the unknown DCP extension {transforms[0]:.80}")
    return places


def _all_are(kind: type, values: list[Any]) -> bool:
    return set(map(type, values)) <= {kind}


def _require_natural(numbers: list[Any]) -> None:
    if numbers and _all_are(int, numbers):
        numbers = [min(numbers), max(numbers)]
    for number in numbers:
        natural_number(number)


def _are_shapes(values: list[Any]) -> bool:
    """Whether all are tuples of a possible length. One that holds anything but sizes raises.

    Equal shapes are mostly one object, which is checked once. They are not hashed: that is not safe before the check.
    """
    distinct = list(dict(zip(map(id, values), values, strict=True)).values())
    if not _all_are(tuple, distinct) or max(map(len, distinct), default=0) > limits.DIMENSIONS:
        return False
    _require_natural(list(chain.from_iterable(distinct)))
    return True


def _path(path: Any) -> KeyPath:
    if type(path) is not tuple or len(path) > limits.NESTING or not {str, int}.issuperset(map(type, path)):
        return ()
    return path


def _recalled(file: File) -> bytes | None:
    """A flag for every memo entry that might be fetched. Keeping all would take a gigabyte for a million chunks."""
    if file.size < _SCAN_BYTES or file.read(1, 1) < b"\x04":
        return None
    entries, fetched = 256, [np.arange(256, dtype="u4")]
    for start in range(0, file.size, _SCAN_BYTES):
        data = np.frombuffer(file.read(start, min(_SCAN_BYTES + 4, file.size - start)), "u1")
        entries += int(np.count_nonzero(data == 0x94))  # MEMOIZE
        steps = np.flatnonzero(data[:-4] == ord("j"))  # LONG_BINGET
        fetched.append(np.unique(data[steps[:, None] + np.arange(1, 5)].view("<u4")))
    flags = np.zeros(entries, "u1")
    for indices in fetched:
        flags[indices[indices < entries]] = 1
    return flags.tobytes()
