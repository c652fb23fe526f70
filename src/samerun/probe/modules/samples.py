"""Finding B's samples among A's by their contents, and telling which positions are padding."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from .alignment import RowMap
from .recording import RecordedPass, StoredTensor
from .values import Array, HostTensor, distance

PassTensor = tuple[RecordedPass, StoredTensor]
"""A pass of A, and the tensor that it gave the module."""

_SKETCH_WIDTH = 32
_ROWS_AT_ONCE = 256


class Samples:
    """Which rows of A's passes this rank of B has had."""

    def __init__(self, rank: int, world: int) -> None:
        self._share = rank / world
        self._used: dict[RecordedPass, set[int]] = {}
        self._sizes: dict[RecordedPass, int] = {}
        self._seen: dict[RecordedPass, set[int]] = {}

    def is_untouched(self, source: RecordedPass) -> bool:
        return source not in self._used

    def is_spent(self, source: RecordedPass) -> bool:
        return source in self._used and len(self._used[source]) >= self._sizes[source]

    def count_used(self) -> int:
        return sum(map(len, self._used.values()))

    def take_seen(self) -> list[dict[str, Any]]:
        """For each pass of A, the rows that B had, or had a copy of, since this was last asked."""
        seen = []
        for source, rows in self._seen.items():
            first = source.siblings[0]
            seen.append({"rank": first.rank, "number": first.number, "rows": sorted(rows), "of": self._sizes[source]})
        self._seen = {}
        return seen

    def find(self, value: HostTensor, sources: Sequence[PassTensor], limit: float) -> list[RowMap]:
        """A batch's row maps: by sample, and also by token if it is padded to another length. Empty if A lacks it."""
        array = value.array
        limit = limit if value.is_float else 0
        for source, stored in sorted(sources, key=lambda each: not self.is_untouched(each[0])):
            if stored.shape == array.shape and distance(array, stored.read()).relative <= limit:
                self._sizes[source] = len(array) if array.ndim else 1
                self._used[source] = self._seen[source] = set(range(self._sizes[source]))
                return [RowMap([source])]
        is_padded_otherwise = any(stored.shape[1:] != array.shape[1:] for _, stored in sources)
        may_be_tokens = array.ndim == 2 and not value.is_float
        row_maps = self._by_tokens(array, sources) if may_be_tokens and is_padded_otherwise else []
        for axis in range(min(array.ndim, 2)):
            row_maps = row_maps or self._by_rows(array, axis, sources, limit)
        return row_maps

    def _by_rows(self, array: Array, axis: int, sources: Sequence[PassTensor], limit: float) -> list[RowMap]:
        fitting = [(source, stored) for source, stored in sources if _fits(stored, array, axis)]
        if not fitting:
            return []
        theirs = [np.moveaxis(stored.read(), axis, 0) for _, stored in fitting]
        copies = _copies(np.moveaxis(array, axis, 0), theirs, limit)
        row_map = self._assigned([source for source, _ in fitting], list(map(len, theirs)), copies)
        return [row_map] if row_map else []

    def _by_tokens(self, tokens: Array, sources: Sequence[PassTensor]) -> list[RowMap]:
        passes = [source for source, stored in sources if len(stored.shape) == 2]
        batches = [stored.read() for _, stored in sources if len(stored.shape) == 2]
        theirs = list(itertools.chain(*batches))
        ends: Counter[int] = Counter()
        for row in (*tokens, *theirs):
            ends.update([int(row[0]), int(row[-1])])
        for pad, _ in ends.most_common(3):
            places: dict[bytes, list[int]] = {}
            for place, row in enumerate(theirs):
                places.setdefault(_unpadded(row, pad), []).append(place)
            copies = [places.get(_unpadded(row, pad), []) for row in tokens]
            row_map = self._assigned(passes, list(map(len, batches)), copies) if all(copies) else None
            if row_map:
                return [row_map, _row_map_of_tokens(row_map, tokens, theirs, pad, [batch.size for batch in batches])]
        return []

    def _assigned(self, passes: list[RecordedPass], sizes: list[int], copies: list[list[int]]) -> RowMap | None:
        """Of equal samples, each row takes one that is unused, starting from this rank's share of them all."""
        if not any(copies):
            return None
        homes = []
        for source, size in zip(passes, sizes, strict=True):
            homes += [(source, row, size) for row in range(size)]
        start = round(self._share * len(homes))

        def preference(place: int) -> tuple[bool, int]:
            source, row, _ = homes[place]
            return row in self._used.get(source, ()), (place - start) % len(homes)

        rows = []
        for places in copies:
            rows.append(min(places, key=preference, default=-1))
            for place in places:
                source, row, size = homes[place]
                self._sizes[source] = size
                self._seen.setdefault(source, set()).add(row)
                if place == rows[-1]:
                    self._used.setdefault(source, set()).add(row)
        return RowMap(passes, sizes, np.array(rows))


def row_map_by_content(array: Array, sources: Sequence[PassTensor], limit: float) -> RowMap | None:
    """For a tensor whose every vector is one of A's, in whatever order: the tokens that an expert gets."""
    fitting = [(source, stored) for source, stored in sources if stored.shape[-1:] == array.shape[-1:]]
    if not fitting or array.ndim < 2:
        return None
    theirs = [stored.read().reshape(-1, array.shape[-1]) for _, stored in fitting]
    ours = array.reshape(-1, array.shape[-1])
    if not all(_copies(ours[:: len(ours) // 8 + 1], theirs, limit)):
        return None
    rows = []
    taken: set[int] = set()
    for places in _copies(ours, theirs, limit):
        if not places:
            return None
        rows.append(next((place for place in places if place not in taken), places[0]))
        taken.add(rows[-1])
    return RowMap([source for source, _ in fitting], list(map(len, theirs)), np.array(rows))


def padding_of(inputs: Sequence[HostTensor]) -> Array | None:
    """Which tokens of a batch are padding, if one of the inputs is a mask with its gaps at one end of each row."""
    for value in inputs:
        mask = value.array
        if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
            continue
        changes = np.diff(mask.astype(int))
        if not changes.any() or changes.min() < 0 < changes.max():
            continue
        if mask.any(axis=1).all():
            gaps = np.asarray(mask == 0)
        elif value.dtype == "bool":  # nn.Transformer marks the padding, and the longest row has none
            gaps = mask
        else:
            continue
        if _is_padding(gaps, inputs[0].array):
            return gaps
    return None


def _is_padding(gaps: Array, batch: Array) -> bool:
    """True if some row has no gaps, or all gaps hold one token. A mask of a prompt or a first sentence does neither."""
    if not gaps.any(axis=1).all():
        return True
    return batch.shape[:2] == gaps.shape and bool((batch[gaps] == batch[gaps][0]).all())


def _fits(stored: StoredTensor, array: Array, axis: int) -> bool:
    others = [size for place, size in enumerate(stored.shape) if place != axis]
    return len(stored.shape) == array.ndim and others == [*array.shape[:axis], *array.shape[axis + 1 :]]


def _copies(ours: Array, theirs: list[Array], limit: float) -> list[list[int]]:
    """For each of our rows, the places among all of theirs of the nearest ones, if those lie within the limit."""
    if not limit:
        places: dict[bytes, list[int]] = {}
        for place, row in enumerate(itertools.chain(*theirs)):
            places.setdefault(row.astype("f8").tobytes(), []).append(place)
        return [places.get(row.astype("f8").tobytes(), []) for row in ours]
    known = np.concatenate([_sketch(part) for part in theirs])
    norms = (known**2).sum(axis=1)
    copies = []
    for start in range(0, len(ours), _ROWS_AT_ONCE):
        sought = _sketch(ours[start : start + _ROWS_AT_ONCE])
        for norm, products in zip((sought**2).sum(axis=1), sought @ known.T, strict=True):
            squares = norm - 2 * products + norms
            near = squares <= min(limit**2 * norm, squares.min(initial=math.inf) + 1e-13 * norm)
            copies.append(np.flatnonzero(near).tolist())
    return copies


def _sketch(rows: Array) -> Array:
    """A few sums for each row, which keep the distances between rows."""
    flat = np.nan_to_num(rows.reshape(len(rows), math.prod(rows.shape[1:])).astype("f8"), posinf=0, neginf=0)
    if flat.shape[1] <= _SKETCH_WIDTH:
        return np.asarray(flat)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], flat.shape[1])
    starts = np.linspace(0, flat.shape[1], _SKETCH_WIDTH, endpoint=False).astype(int)
    return np.asarray(np.add.reduceat(flat * signs, starts, axis=1))


def _unpadded(row: Array, pad: int) -> bytes:
    return np.trim_zeros(row.astype("i8") - pad).tobytes()  # type: ignore[no-any-return]


def _row_map_of_tokens(samples: RowMap, tokens: Array, theirs: list[Array], pad: int, sizes: list[int]) -> RowMap:
    assert samples.rows is not None
    starts = np.cumsum([0, *map(len, theirs)])
    rows = []
    for row, place in zip(tokens, samples.rows, strict=True):
        shift = np.argmax(theirs[place] != pad) - np.argmax(row != pad)
        positions = np.arange(len(row)) + shift
        inside = (positions >= 0) & (positions < len(theirs[place]))
        rows.append(np.where(inside, starts[place] + positions, -1))
    return RowMap(samples.passes, sizes, np.concatenate(rows))
