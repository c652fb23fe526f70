"""The live state at one moment: what each rank writes down, and how all ranks' states are read as one."""

import functools
import pickle
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from samerun.core.boxes import Box, Shape
from samerun.core.checkpoint import KeyPath, Tensor, Value
from samerun.core.dtypes import dtype_named
from samerun.core.numbers import Array, widened
from samerun.core.pieces import Piece
from samerun.core.reader import Reader
from samerun.storage import Store, open_store

Role = Literal["parameter", "buffer", "optimizer", "setting", "other", "attribute"]
"""A setting is a scheduler's or a parameter group's. An attribute is anything that its owner does not declare as state:
a buffer that is not persistent, or a field that `state_dict()` leaves out. It may be no more than a cache."""

MODEL_ROLES = ("parameter", "buffer", "optimizer")

WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""The names under which wrappers hold a module. Keys leave them out, and DDP's "module" too."""

Moment = Literal["built", "trained", "saved", "junked", "loaded", "stepped"]


class ShardDigest(NamedTuple):
    box: Box
    digest: bytes
    offset: int
    """In the rank's data file."""


class Leaf(NamedTuple):
    """One rank's part of a tensor or, with no dtype, a plain value."""

    role: Role
    value: Any = None
    dtype: str = ""
    shape: Shape = ()
    shards: tuple[ShardDigest, ...] = ()
    sharded: bool = False
    """Whether the tensor itself says which part this is, as a DTensor does."""
    owner: KeyPath = ()
    """For an optimizer's state, the entry of its parameter."""
    statistic: bool = False
    """A buffer whose copies differ by design: BatchNorm's, or one that DDP overwrites with rank 0's."""
    uniform: bool = False
    """Whether it has several elements, all the same."""

    @property
    def content(self) -> Hashable:
        """Equal for equal contents in the same sharding. `3` and `3.0` are the same number."""
        if self.dtype:
            return self.dtype, self.shape, tuple(shard[:2] for shard in self.shards)
        return repr(self.value) if self.value != self.value else (self.value,)


class RankState(NamedTuple):
    """One rank's state."""

    leaves: dict[KeyPath, Leaf]
    owners: set[KeyPath]
    ties: dict[KeyPath, KeyPath]
    """For each further name of a parameter, an optimizer or a tensor of its state, the first name."""
    opaque: list[KeyPath]
    """Things that we cannot look into."""
    junk: dict[KeyPath, bytes]
    """The item that each tensor was filled with."""
    gradients: set[KeyPath]
    """The tensors that hold a gradient other than zero."""


def digest(data: Array | bytes) -> bytes:
    return xxhash.xxh3_128_digest(data if isinstance(data, bytes) else data.reshape(-1).view("u1").data)


def state_file(folder: Path, moment: Moment, rank: int) -> Path:
    return folder / f"{rank}.{moment}"


def data_file(folder: Path, rank: int) -> Path:
    """Findings quote this name, to say where a shard lay."""
    return folder / f"rank {rank}"


class Snapshot:
    """All ranks' state at one moment."""

    def __init__(self, folder: Path, moment: Moment, world: int) -> None:
        self.folder = folder
        self.ranks: list[RankState] = [pickle.loads(state_file(folder, moment, r).read_bytes()) for r in range(world)]
        self.copies: dict[KeyPath, dict[int, Leaf]] = {}
        for rank, state in enumerate(self.ranks):
            for path, leaf in state.leaves.items():
                self.copies.setdefault(path, {})[rank] = leaf

    @staticmethod
    def taken(folder: Path, moment: Moment, world: int) -> bool:
        return all(state_file(folder, moment, rank).exists() for rank in range(world))

    @functools.cached_property
    def store(self) -> Store:
        return open_store(self.folder)

    @property
    def gradients(self) -> set[KeyPath]:
        return set().union(*(state.gradients for state in self.ranks))

    @property
    def tied(self) -> set[KeyPath]:
        """The keys that are further names of something else, on any rank."""
        return set().union(*(state.ties for state in self.ranks))

    def first(self, path: KeyPath) -> Leaf:
        return next(iter(self.copies[path].values()))

    def get(self, path: KeyPath, rank: int) -> Leaf | None:
        return self.copies.get(path, {}).get(rank)

    def odd_ranks(self, path: KeyPath) -> list[int]:
        """The ranks whose copy differs from the first one of the same part."""
        seen: dict[Hashable, Hashable] = {}
        odd = []
        for rank, leaf in self.copies.get(path, {}).items():
            parts = [shard[:2] for shard in leaf.shards] if leaf.sharded else [(None, leaf.content)]
            for part, content in parts:
                seen.setdefault(part, content)
            if any(seen[part] != content for part, content in parts):
                odd.append(rank)
        return odd

    def item(self, path: KeyPath, rank: int | None = None) -> Tensor | Value:
        """The whole, as `rank` has it. What that rank does not hold comes from the first that does."""
        copies = self.copies[path]
        rank = rank if rank in copies else next(iter(copies))
        assert rank is not None
        leaf = copies[rank]
        if not leaf.dtype:
            return Value(path, leaf.value)
        dtype = dtype_named(leaf.dtype)
        pieces: dict[Box, Piece] = {}
        for holder in (rank, *copies) if leaf.sharded else (rank,):
            for box, _, offset in copies[holder].shards:
                file = data_file(self.folder, holder).name
                pieces.setdefault(box, Piece(box.start, box.shape, file, offset, box.volume * dtype.itemsize))
        return Tensor(path, dtype, leaf.shape, list(pieces.values()))

    def read(self, path: KeyPath, rank: int | None = None, box: Box | None = None) -> Array:
        return self.read_item(self.item(path, rank), box)

    def read_item(self, tensor: Tensor | Value, box: Box | None = None) -> Array:
        assert isinstance(tensor, Tensor)
        return Reader(self.store).read(tensor.window(box))

    def numbers(self, path: KeyPath, rank: int | None = None) -> Array | None:
        """A tensor's or a number's values, widened. None for anything else."""
        item = self.item(path, rank)
        if isinstance(item, Value):
            return np.asarray(item.value) if isinstance(item.value, int | float) else None
        return None if item.dtype.kind == "opaque" else widened(item.dtype, self.read_item(item))

    def has(self, path: KeyPath, rank: int | None, other: Leaf | None) -> bool:
        """True if `other`, however it is sharded, equals the same region of `item(path, rank)`."""
        if other is None or path not in self.copies:
            return other is None and (rank is None or self.get(path, rank) is None)
        own = None if rank is None else self.get(path, rank)
        own = own or self.first(path)
        if own.content == other.content:
            return True
        if not own.dtype or (own.dtype, own.shape) != (other.dtype, other.shape):
            return False
        if [shard.box for shard in own.shards] == [shard.box for shard in other.shards]:
            return False
        return all(digest(self.read(path, rank, shard.box)) == shard.digest for shard in other.shards)

    def differing(self, other: "Snapshot", paths: Iterable[KeyPath] | None = None) -> dict[KeyPath, list[int]]:
        """Where a snapshot of the same layout differs, rank by rank."""
        found: dict[KeyPath, list[int]] = {}
        if paths is None:
            paths = self.copies | other.copies
        for path in paths:
            ranks = [rank for rank in range(len(self.ranks)) if not self.has(path, rank, other.get(path, rank))]
            if ranks:
                found[path] = ranks
        return found

    def changed_since(self, earlier: "Snapshot", path: KeyPath) -> bool:
        """True if any rank's copy changed. Only digests are compared, so `earlier` need not have kept its data."""
        return self.contents(path) != earlier.contents(path)

    def contents(self, path: KeyPath) -> dict[int, Hashable]:
        """The `content` of each rank's copy."""
        return {rank: leaf.content for rank, leaf in self.copies.get(path, {}).items()}
