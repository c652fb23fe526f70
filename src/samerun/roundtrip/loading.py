"""Is the state after a load the one that was recorded before the save? Key by key, and rank by rank."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from samerun.core.boxes import Box
from samerun.core.checkpoint import KeyPath, Tensor, Value
from samerun.roundtrip.manual_shards import best_fit
from samerun.roundtrip.results import Loader, Saver
from samerun.roundtrip.saving import drifted_copies
from samerun.roundtrip.snapshot import MODEL_ROLES

_MEAN_ERROR = 1e-6

Item = Tensor | Value | None
Kind = Literal[
    "junk",
    "as_built",
    "never_made",
    "copies_differ",
    "own_copy_lost",
    "untied",
    "statistic",
    "unplaced",
    "per_rank",
    "no_rank",
]


@dataclass
class LoadDifferences:
    """How the loaded state differs from the record, by kind. Each key comes with the ranks on which it does."""

    kinds: dict[Kind, dict[KeyPath, list[int]]] = field(default_factory=lambda: defaultdict(dict))
    pairs: dict[KeyPath, tuple[Item, Item]] = field(default_factory=dict)
    """The recorded and the loaded item, for `diff` to measure and, unless the key is junk or as built, to explain."""
    ranks: dict[KeyPath, list[int]] = field(default_factory=dict)
    junk_boxes: dict[KeyPath, Box] = field(default_factory=dict)
    """Where the junk lies, in tensors that were loaded in part."""


def find_differences(saver: Saver, loader: Loader, per_rank: set[KeyPath]) -> LoadDifferences:
    """Compare the loaded state with the record. `per_rank` are the keys that differ by rank in any layout."""
    comparison = _LoadComparison(saver, loader, per_rank)
    drifted = set(drifted_copies(saver))
    for path in saver.trained.copies:
        if saver.trained.first(path).role != "attribute" and path not in drifted:
            comparison.check_recorded_key(path)
    for path in loader.loaded.copies:
        if path not in saver.trained.copies and path not in saver.saved.copies:
            comparison.check_new_key(path)
    comparison.check_ties()
    return comparison.found


class _LoadComparison:
    def __init__(self, saver: Saver, loader: Loader, per_rank: set[KeyPath]) -> None:
        self.saver, self.loader, self.per_rank = saver, loader, per_rank
        self.record, self.loaded = saver.trained, loader.loaded
        self.same_layout = saver.task.layout == loader.task.layout
        self.world = range(loader.task.layout.world)
        self.found = LoadDifferences()

    def check_recorded_key(self, path: KeyPath) -> None:
        leaf, got = self.record.first(path), self.loaded.copies.get(path, {})
        own_copies = bool(self.record.odd_ranks(path))
        wrong = [rank for rank in self.world if not self._is_right(path, rank)]
        if not wrong and (self.same_layout or not own_copies):
            return
        statistic = leaf.statistic and own_copies and all(copy.shape == leaf.shape for copy in got.values())
        if statistic and self._is_a_copy_or_mean(path):
            if not all(self.record.has(path, 0, copy) for copy in got.values()):
                self.found.kinds["statistic"][path] = []
            return
        if not self.same_layout and not statistic:
            if leaf.role not in MODEL_ROLES and self._belongs_to_layout(path):
                return
            by_hand = self.saver.shards_by_hand or self.loader.shards_by_hand
            reshaped = by_hand and any(copy.shape != leaf.shape for copy in got.values())
            if leaf.role in MODEL_ROLES and got and (own_copies or reshaped) and not self._holds_junk(path):
                self._check_manual_shards(path)
                return
        self._add_wrong_key(path, wrong or list(self.world), own_copies)

    def check_new_key(self, path: KeyPath) -> None:
        role = self.loaded.first(path).role
        # A load may leave a note of its own, but may not keep what training had removed, or lengthen a list.
        if path in self.loader.junked.copies:
            is_stale = self.same_layout
        else:
            is_stale = isinstance(path[-1], int) and self._has_siblings(path)
        if role in MODEL_ROLES or (role != "attribute" and is_stale):
            self.found.pairs[path] = None, self.loaded.item(path)

    def check_ties(self) -> None:
        for rank, (before, after) in enumerate(zip(self.loader.junked.ranks, self.loaded.ranks, strict=True)):
            for path, first in before.ties.items():
                leaf = before.leaves.get(path)
                if leaf and leaf.role == "optimizer":
                    continue  # a load may copy what a fresh optimizer shares
                if after.ties.get(path) != first and any(key[: len(first)] == first for key in after.leaves):
                    self.found.kinds["untied"].setdefault(path, []).append(rank)

    def _has_siblings(self, path: KeyPath) -> bool:
        return (*path[:-1], 0) in self.record.copies

    def _is_right(self, path: KeyPath, rank: int) -> bool:
        got = self.loaded.get(path, rank)
        peer = rank if self.same_layout else None
        if got is None and not self.same_layout:
            return path in self.loaded.copies and not self._should_hold(path, rank)
        if self.record.has(path, peer, got) or (path in self.saver.touched and self.saver.saved.has(path, peer, got)):
            return True
        # A count that comes back as a tensor of one element, or the other way round, is the same count.
        if got is None or bool(got.dtype) == bool(self.record.first(path).dtype):
            return False
        a, b = self.record.numbers(path, peer), self.loaded.numbers(path, rank)
        return a is not None and b is not None and a.size == b.size == 1 and a.item() == b.item()

    def _should_hold(self, path: KeyPath, rank: int) -> bool:
        """True if this rank of another layout needs the key. It may hold no part of a layer, or of its state."""
        owner = self.record.first(path).owner
        if owner:
            return owner in self.loaded.ranks[rank].owners
        return path not in self.loader.built.copies or rank in self.loader.built.copies[path]

    def _belongs_to_layout(self, path: KeyPath) -> bool:
        """True if the key depends on the layout, so that it has no right value in another one."""
        leaf, built = self.record.first(path), self.loader.built
        if path in self.saver.built.copies and path not in built.copies:
            if path not in self.loaded.copies and self.saver.changed_in_training(path):
                self.found.kinds["no_rank"][path] = []
                self.found.kinds["per_rank"][path] = []
            return True
        if not leaf.dtype and not self.saver.changed_in_training(path) and not self.loader.changed_in_loading(path):
            return True
        if (path in self.per_rank or built.odd_ranks(path)) and not self._holds_junk(path):
            self.found.kinds["per_rank"][path] = []
            return True
        return False

    def _check_manual_shards(self, path: KeyPath) -> None:
        joined = best_fit(path, (self.record, self.loaded), (self.saver.task.layout, self.loader.task.layout))
        if joined and joined.fit == "same":
            return
        saved = set(self.record.contents(path).values())
        loaded = set(self.loaded.contents(path).values())
        if loaded < saved:
            self.found.kinds["own_copy_lost"][path] = []
        elif joined and (joined.fit == "different" or loaded == saved):
            self.found.pairs[path] = joined.recorded, joined.loaded
        else:
            all_back = loaded == saved and self.record.first(path).role == "buffer"
            self.found.kinds["per_rank" if all_back else "unplaced"][path] = []

    def _add_wrong_key(self, path: KeyPath, ranks: list[int], own_copies: bool) -> None:
        rank, kinds = ranks[0], self.found.kinds
        got = self.loaded.copies.get(path, {})
        if own_copies and rank in got and got[rank].content in self.record.contents(path).values():
            kinds["own_copy_lost"][path] = ranks
            return
        self.found.ranks[path] = ranks
        if not own_copies and (self.loaded.odd_ranks(path) or (got and rank not in got)):
            kinds["copies_differ"][path] = ranks
        recorded = self.record.item(path, rank if self.same_layout else None)
        if rank not in got:
            if self.loader.junked.get(path, rank) or self.record.first(path).role == "parameter":
                self.found.pairs[path] = recorded, None
            else:
                kinds["never_made"][path] = ranks
            return
        item, before = self.loaded.item(path, rank), self.loader.junked.get(path, rank)
        self.found.pairs[path] = recorded, item
        if self._is_mostly_junk(path, recorded, item):
            kinds["junk"][path] = ranks
        elif before and before.content == got[rank].content:
            kinds["as_built"][path] = ranks

    def _junk_mask(self, path: KeyPath, item: Item) -> "np.ndarray | None":
        junk = next((state.junk[path] for state in self.loaded.ranks if path in state.junk), None)
        if not isinstance(item, Tensor) or junk is None or len(junk) != item.dtype.itemsize:
            return None
        return np.asarray(self.loaded.read_item(item) == np.frombuffer(junk, item.dtype.bits)[0])

    def _holds_junk(self, path: KeyPath) -> bool:
        for rank in self.loaded.copies.get(path, ()):
            mask = self._junk_mask(path, self.loaded.item(path, rank))
            if mask is not None and mask.size and mask.all():
                return True
        return False

    def _is_mostly_junk(self, path: KeyPath, recorded: Item, item: Item) -> bool:
        """Whether junk accounts for more of the difference than chance would."""
        junk = self._junk_mask(path, item)
        if junk is None or not isinstance(recorded, Tensor):
            return False
        assert isinstance(item, Tensor)
        if (recorded.dtype, recorded.shape) != (item.dtype, item.shape):
            return bool(junk.all()) and self.loader.shards_by_hand
        differs = self.record.read_item(recorded) != self.loaded.read_item(item)
        if 10 * (junk & differs).sum() < max(differs.sum(), 1):
            return False
        if not junk.all():
            self.found.junk_boxes[path] = _bounding_box(junk & differs)
        return True

    def _is_a_copy_or_mean(self, path: KeyPath) -> bool:
        saved = [self.record.numbers(path, rank) for rank in self.record.copies[path]]
        if any(copy is None or copy.shape != self.record.first(path).shape for copy in saved):
            return False
        stacked = np.array(saved)
        slack = _MEAN_ERROR * abs(stacked).max(axis=0)

        def fits(rank: int) -> bool:
            if any(self.record.has(path, peer, self.loaded.get(path, rank)) for peer in self.record.copies[path]):
                return True
            got = self.loaded.numbers(path, rank)
            return got is not None and got.shape == slack.shape and bool((abs(got - stacked.mean(0)) <= slack).all())

        return path in self.loaded.copies and all(map(fits, self.loaded.copies[path]))


def _bounding_box(mask: np.ndarray) -> Box:
    start, shape = [], []
    for indices in np.nonzero(mask):
        start.append(int(indices.min()))
        shape.append(int(indices.max() - indices.min()) + 1)
    return Box(tuple(start), tuple(shape))
