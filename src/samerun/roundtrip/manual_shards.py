"""Plain tensors that the case shards by hand. Nothing says where a shard belongs, so we try the usual ways."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from samerun.core.checkpoint import KeyPath, Tensor
from samerun.roundtrip.layouts import ParallelLayout
from samerun.roundtrip.snapshot import Snapshot

Fit = Literal["same", "reordered", "different"]
_BEST_FIRST: list[Fit] = ["same", "reordered", "different"]


class JoinedPair(NamedTuple):
    """The whole tensors that the two sides' shards make up, and how well they agree."""

    fit: Fit
    recorded: Tensor
    loaded: Tensor


def best_fit(
    path: KeyPath, sides: tuple[Snapshot, Snapshot], layouts: tuple[ParallelLayout, ParallelLayout]
) -> JoinedPair | None:
    """How well the two sides agree when each one's shards are laid end to end. None if no way gives equal shapes."""
    fits = []
    for a, b in itertools.product(_joined(path, sides[0], layouts[0]), _joined(path, sides[1], layouts[1])):
        is_flat = 1 in (len(a.shape), len(b.shape))  # FSDP1 flattens what it shards
        if a.shape != b.shape and not (is_flat and math.prod(a.shape) == math.prod(b.shape)):
            continue
        x, y = sides[0].read_item(a).reshape(-1), sides[1].read_item(b).reshape(-1)
        fit: Fit = "different"
        if a.dtype == b.dtype and np.array_equal(np.sort(x), np.sort(y)):
            fit = "same" if np.array_equal(x, y) else "reordered"
        fits.append(JoinedPair(fit, a, b))
    return min(fits, key=lambda pair: _BEST_FIRST.index(pair.fit), default=None)


def _joined(path: KeyPath, snapshot: Snapshot, layout: ParallelLayout) -> Iterator[Tensor]:
    """Each whole tensor that the ranks' copies or shards could make up."""
    copies, ranks = snapshot.copies[path], range(layout.world)
    if not all(leaf.dtype for leaf in copies.values()):
        return
    whole = snapshot.item(path)
    if isinstance(whole, Tensor) and not snapshot.odd_ranks(path):
        yield whole
    if snapshot.first(path).sharded:
        return
    contents = [snapshot.contents(path).get(rank) for rank in ranks]
    # For each rank, the first one that should hold the same shard.
    cut_along_tp = tuple(rank % layout.tp for rank in ranks)
    cut_along_dp = tuple(rank - rank % layout.tp for rank in ranks)
    for firsts in {cut_along_tp, cut_along_dp, tuple(ranks)}:
        if len(set(firsts)) == 1 or contents != [contents[first] for first in firsts]:
            continue
        items = [snapshot.item(path, rank) for rank in sorted(copies.keys() & firsts)]
        shards = [item for item in items if isinstance(item, Tensor)]
        for axis in range(len(shards[0].shape)):
            if _can_join(shards, axis):
                yield _end_to_end(shards, axis)


def _can_join(shards: list[Tensor], axis: int) -> bool:
    forms = {(shard.dtype, len(shard.shape), shard.shape[:axis], shard.shape[axis + 1 :]) for shard in shards}
    return len(forms) == 1


def _end_to_end(shards: list[Tensor], axis: int) -> Tensor:
    first, pieces, length = shards[0], [], 0
    for shard in shards:
        start = tuple(length if i == axis else 0 for i in range(len(first.shape)))
        pieces += [msgspec.structs.replace(piece, start=start) for piece in shard.pieces]
        length += shard.shape[axis]
    return Tensor(first.path, first.dtype, (*first.shape[:axis], length, *first.shape[axis + 1 :]), pieces)
