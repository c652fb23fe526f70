"""What one save and one load left behind to be judged."""

import functools
from dataclasses import dataclass

from samerun.core.checkpoint import KeyPath
from samerun.roundtrip.snapshot import Moment, Snapshot
from samerun.roundtrip.task import Task


@dataclass(eq=False)
class JobResult:
    task: Task

    def _at(self, moment: Moment) -> Snapshot:
        return Snapshot(self.task.folder, moment, self.task.layout.world)

    def reached(self, moment: Moment) -> bool:
        return Snapshot.taken(self.task.folder, moment, self.task.layout.world)

    @functools.cached_property
    def built(self) -> Snapshot:
        return self._at("built")

    @functools.cached_property
    def stepped(self) -> Snapshot:
        return self._at("stepped")

    @functools.cached_property
    def shards_by_hand(self) -> bool:
        """Whether ranks begin with different plain parameters, so that we cannot take these for copies."""
        for path in self.built.copies:
            leaf = self.built.first(path)
            if leaf.role == "parameter" and not leaf.sharded and self.built.odd_ranks(path):
                return True
        return False


class Saver(JobResult):
    """The snapshots of the job that trained and saved."""

    @functools.cached_property
    def trained(self) -> Snapshot:
        """The record: the live state just before the save."""
        return self._at("trained")

    @functools.cached_property
    def saved(self) -> Snapshot:
        return self._at("saved")

    @functools.cached_property
    def declared(self) -> list[KeyPath]:
        """The recorded keys that are state, and not mere attributes."""
        return [path for path in self.trained.copies if self.trained.first(path).role != "attribute"]

    @functools.cached_property
    def touched(self) -> dict[KeyPath, list[int]]:
        """What the save itself changed in the live state, and on which ranks."""
        return self.trained.differing(self.saved)

    @functools.cached_property
    def per_rank(self) -> set[KeyPath]:
        """The keys outside the model that differ by rank, such as a generator or a position in the data."""
        paths = set()
        for path, copies in self.trained.copies.items():
            leaf = self.trained.first(path)
            if leaf.role not in ("other", "setting") or leaf.sharded:
                continue
            if len(copies) < self.task.layout.world or self.trained.odd_ranks(path):
                paths.add(path)
        return paths

    def changed_in_training(self, path: KeyPath) -> bool:
        return self.trained.changed_since(self.built, path)


class Loader(JobResult):
    """The snapshots of a job that was filled with junk and then loaded."""

    @functools.cached_property
    def junked(self) -> Snapshot:
        return self._at("junked")

    @functools.cached_property
    def loaded(self) -> Snapshot:
        return self._at("loaded")

    def changed_in_loading(self, path: KeyPath) -> bool:
        return self.loaded.changed_since(self.junked, path)
