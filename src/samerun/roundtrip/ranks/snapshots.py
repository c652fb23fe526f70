"""Writing down a rank's state, and filling it with junk."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from samerun.core.checkpoint import KeyPath, join_key
from samerun.core.globs import matcher
from samerun.core.numbers import Array
from samerun.roundtrip.ranks.shards import is_tensor, local_part, raw_bytes
from samerun.roundtrip.ranks.walk import Found, Walk
from samerun.roundtrip.snapshot import Leaf, Moment, RankState, ShardDigest, data_file, digest, state_file

# Finite, small and not round. Two of each, so that one of them differs from what was saved.
_FLOAT_JUNK = (0.7193, 0.3671)
_INT_JUNK = (113, 0)


class SnapshotWriter:
    def __init__(self, state: Mapping[Any, Any], folder: Path, rank: int, ignore: tuple[str, ...]) -> None:
        self._state, self._folder, self._rank = state, folder, rank
        self._ignored = matcher(ignore) if ignore else None
        self._declared = set(state)
        self._known: dict[int, tuple[KeyPath, Any]] = {}
        self._offsets: dict[bytes, int] = {}
        self._junk: dict[KeyPath, bytes] = {}

    def walk(self) -> Walk:
        return Walk(self._state, self._declared, self._known)

    def record(self, moment: Moment, *, data: bool = True) -> RankState:
        """Without `data`, only digests are kept."""
        walk = self.walk()
        with open(data_file(self._folder, self._rank), "ab") as file:
            leaves = {}
            for path, found in walk.found.items():
                if self._wanted(path):
                    leaves[path] = self._leaf(path, found, file if data else None)
        ties = {path: first for path, first in walk.ties.items() if self._wanted(path) and self._wanted(first)}
        gradients = {path for path in leaves if _has_gradient(walk.found[path].thing)}
        opaque = [path for path in walk.opaque if self._wanted(path)]
        state = RankState(leaves, walk.owners, ties, opaque, self._junk, gradients)
        partial = state_file(self._folder, moment, self._rank).with_suffix(".partial")
        partial.write_bytes(pickle.dumps(state))
        partial.rename(state_file(self._folder, moment, self._rank))
        return state

    def fill_with_junk(self, first_items: Mapping[KeyPath, bytes], spared: set[KeyPath]) -> None:
        """Overwrite every tensor that is declared as state, with a value that its saved first item is not."""
        found = self.walk().found
        with torch.inference_mode():
            for path, (role, thing, *_) in found.items():
                if role in ("attribute", "setting") or not is_tensor(thing) or path in spared or not self._wanted(path):
                    continue
                for _, shard in local_part(thing).shards:
                    numbers = _FLOAT_JUNK if shard.is_floating_point() or shard.is_complex() else _INT_JUNK
                    items = [torch.tensor(number, device="cpu").to(shard.dtype) for number in numbers]
                    item = next(item for item in items if raw_bytes(item).tobytes() != first_items.get(path))
                    shard.fill_(item)
                    self._junk[path] = raw_bytes(item).tobytes()

    def zero_gradients(self, paths: Iterable[KeyPath]) -> None:
        found = self.walk().found
        for path in paths:
            if path in found and _has_gradient(found[path].thing):
                found[path].thing.grad.detach().zero_()

    def _wanted(self, path: KeyPath) -> bool:
        return not (self._ignored and self._ignored(join_key(path)))

    def _leaf(self, path: KeyPath, found: Found, file: Any) -> Leaf:
        if not is_tensor(found.thing):
            return Leaf(found.role, found.thing, owner=found.owner)
        try:
            local = local_part(found.thing)
        except ValueError as error:
            # As a value, this differs from the tensor that should be there, and says why.
            return Leaf(found.role, f"<{error}>", owner=found.owner)
        shards, uniform = [], bool(local.shards)
        for box, shard in local.shards:
            raw = raw_bytes(shard)
            own = digest(raw)
            if file and own not in self._offsets:
                self._offsets[own] = file.tell()
                file.write(raw.data)
            shards.append(ShardDigest(box, own, self._offsets.get(own, -1)))
            uniform = uniform and box.volume > 1 and _is_uniform(raw, shard.element_size())
        return Leaf(
            role=found.role,
            dtype=local.dtype,
            shape=local.shape,
            shards=tuple(shards),
            sharded=local.mesh_ranks is not None,
            owner=found.owner,
            statistic=found.statistic,
            uniform=uniform,
        )


def _has_gradient(thing: object) -> bool:
    if not isinstance(thing, torch.Tensor) or not thing.is_leaf or thing.grad is None:
        return False
    # Only some ranks may have one, so a DTensor's pending sums must not be reduced.
    own = getattr(thing.grad, "_local_tensor", thing.grad)
    return any(raw_bytes(shard).any() for _, shard in local_part(own).shards)


def _is_uniform(raw: Array, itemsize: int) -> bool:
    return raw[:itemsize].tobytes() == raw[-itemsize:].tobytes() and bool((raw[itemsize:] == raw[:-itemsize]).all())
