"""Plain tensors that the case shards by hand. Nothing says where a shard belongs, so we try the usual ways."""

import math
from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np

from samerun.core.checkpoint import KeyPath, Tensor
from samerun.roundtrip.layouts import ParallelLayout
from samerun.roundtrip.snapshot import Snapshot

Fit = Literal["same", "reordered", "different"]
_BEST_FIRST: list[Fit] = ["same", "reordered", "different"]


def best_fit(
    path: KeyPath, sides: tuple[Snapshot, Snapshot], layouts: tuple[ParallelLayout, ParallelLayout]
) -> tuple[Fit, Tensor, Tensor] | None:
    """How well the two sides agree when each one's shards are laid end to end. None if no way gives equal shapes."""
    fits = []
    for a in _joined(path, sides[0], layouts[0]):
        for b in _joined(path, sides[1], layouts[1]):
            # FSDP1 flattens what it shards.
            if a.shape == b.shape or (1 in (len(a.shape), len(b.shape)) and math.prod(a.shape) == math.prod(b.shape)):
                x, y = sides[0].read_item(a).reshape(-1), sides[1].read_item(b).reshape(-1)
                fit: Fit = "different"
                if a.dtype == b.dtype and np.array_equal(np.sort(x), np.sort(y)):
                    fit = "same" if np.array_equal(x, y) else "reordered"
                fits.append((fit, a, b))
    return min(fits, key=lambda found: _BEST_FIRST.index(found[0]), default=None)


def _joined(path: KeyPath, snapshot: Snapshot, layout: ParallelLayout) -> Iterator[Tensor]:
    copies, everyone = snapshot.copies[path], range(layout.world)
    if not all(leaf.dtype for leaf in copies.values()):
        return
    if not snapshot.odd_ranks(path) and isinstance(whole := snapshot.item(path), Tensor):
        yield whole
    if snapshot.first(path).sharded:
        return
    contents = [copies[rank].content if rank in copies else None for rank in everyone]
    # For each rank, the first that should hold the same shard, if the tensor is cut along tp, along dp or along both.
    for firsts in {tuple(r % layout.tp for r in everyone), tuple(r - r % layout.tp for r in everyone), tuple(everyone)}:
        if len(set(firsts)) > 1 and contents == [contents[first] for first in firsts]:
            items = [snapshot.item(path, rank) for rank in sorted(copies.keys() & firsts)]
            shards = [item for item in items if isinstance(item, Tensor)]
            for axis in range(len(shards[0].shape)):
                if len({(s.dtype, len(s.shape), s.shape[:axis], s.shape[axis + 1 :]) for s in shards}) == 1:
                    yield _end_to_end(shards, axis)


def _end_to_end(shards: list[Tensor], axis: int) -> Tensor:
    first, pieces, length = shards[0], [], 0
    for shard in shards:
        start = tuple(length * (i == axis) for i in range(len(first.shape)))
        pieces += [msgspec.structs.replace(piece, start=start) for piece in shard.pieces]
        length += shard.shape[axis]
    return Tensor(first.path, first.dtype, (*first.shape[:axis], length, *first.shape[axis + 1 :]), pieces)
