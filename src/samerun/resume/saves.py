"""Finding a run's checkpoints among all that it wrote."""

import fnmatch
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from samerun.probe.folder import Version, listing
from samerun.resume.contents import is_text, may_be_checkpoint
from samerun.resume.logs import classify_logs
from samerun.saves.families import family
from samerun.saves.names import is_temporary
from samerun.saves.paths import is_extra, path_of_save
from samerun.traces.reader import Trace
from samerun.traces.records import Write


class Written(NamedTuple):
    """One version of a file, and the update that it followed."""

    name: str
    size: int
    update: int = 0


@dataclass
class Save:
    """What was written between one update and the next."""

    update: int
    main: str
    """Its file of the family that stands for a checkpoint. Without one it is no checkpoint."""
    files: dict[str, int] = field(default_factory=dict)
    """Each file's size."""
    pending: int = 0
    """Backward passes made towards the next update."""


@dataclass
class CheckpointFiles:
    """Which files are checkpoints. By default, those of the largest kind that is written again and again."""

    glob: str | None
    mains: set[str] = field(default_factory=set)
    """The family that stands for a checkpoint, or the two if saves take turns between them."""
    _lasting: set[str] = field(default_factory=set)
    _is_log: dict[str, bool] = field(default_factory=dict)
    """By family."""

    def admits(self, name: str) -> bool:
        if self.glob:
            return self._matched(name) is not None
        return not self.is_log(name) and not self.is_temporary(name)

    def is_temporary(self, name: str) -> bool:
        return is_temporary(name) and family(name) not in self._lasting

    def learn_lasting(self, out: str) -> None:
        """What a whole run has left in `out` is not temporary, whatever its name."""
        self._lasting = set(map(family, listing(out)))

    def is_log(self, name: str) -> bool:
        return self._is_log.get(family(name), False)

    def learn_logs(self, trace: Trace, versions: Iterable[Version], out: str) -> None:
        """The first run that writes a family decides: in a killed run, a torn checkpoint may look like a log."""
        new = [version for version in versions if family(version[0]) not in self._is_log]
        self._is_log |= classify_logs(trace, new, out)

    def is_main(self, name: str) -> bool:
        return family(name) in self.mains

    def learn(self, files: Iterable[Written], trace: Trace, out: str) -> None:
        families: dict[str, list[Written]] = {}
        for file in files:
            if self.admits(file.name):
                families.setdefault(family(file.name), []).append(file)

        def merit(kind: str) -> tuple[bool, bool, bool, bool, int, int]:
            own = families[kind]
            mid_run = any(0 < file.update < len(trace.updates) for file in own) if trace.ranks else len(own) > 1
            return mid_run, not is_temporary(kind), not is_extra(kind), len(own) > 1, _bulk(own), len(own)

        if ranked := sorted(sorted(families), key=merit, reverse=True):
            rivals = [(kind, families[kind][-1]) for kind in ranked if merit(kind)[:2] == merit(ranked[0])[:2]]
            likely = (kind for kind, file in rivals if may_be_checkpoint(trace, out, file.name, file.update))
            main = next(likely, ranked[0])
            self.mains = {main, *(kind for kind in families if _take_turns(families[main], families[kind]))}

    def path(self, save: Save) -> str:
        """What `{checkpoint}` stands for: the file, or the folder that was written with it."""
        if self.glob:
            return self._matched(save.main) or save.main
        return path_of_save(save.main, save.files)

    def _matched(self, name: str) -> str | None:
        pattern = (self.glob or "").removeprefix("{out}/").rstrip("/")
        paths = [*map(str, reversed(PurePosixPath(name).parents)), name][1:]
        return next((p for p in paths if fnmatch.fnmatchcase(p, pattern) or PurePosixPath(p).match(pattern)), None)


def _bulk(files: list[Written]) -> int:
    """The size to the nearest few percent, so that of two copies of the state the more frequent wins."""
    return int(max(file.size for file in files) ** 0.1 * 40)


def _take_turns(a: list[Written], b: list[Written]) -> bool:
    """As `slot_a.pt` and `slot_b.pt` do, so that one is always whole."""
    turns = sorted(a + b, key=lambda file: file.update)
    names = {file.name for file in turns}
    if len(turns) < 3 or len(names) != 2 or abs(_bulk(a) - _bulk(b)) > 1 or any(map(is_extra, names)):
        return False
    return all(x.update < y.update and x.name != y.name for x, y in itertools.pairwise(turns))


def _first_seen(trace: Trace) -> dict[Version, tuple[int, int]]:
    """For each version of a file, the update and the further backward passes after which it was first there.

    Where a rank is seen to write the file, only its own count holds: the others may be some steps behind it.
    """
    written = [_targets(own.writes) for own in trace.listings]
    written_by_any = set().union(*written)
    sightings = []
    for own, own_names in zip(trace.listings, written, strict=True):
        for record in own.seen:
            for name, stamp in record.changed.items():
                paths = {name, *map(str, PurePosixPath(name).parents)}  # a folder may be renamed whole
                if paths & own_names or not paths & written_by_any:
                    sightings.append(((record.update, record.backwards), (name, stamp)))
    seen: dict[Version, tuple[int, int]] = {}
    for moment, version in sorted(sightings):
        seen.setdefault(version, moment)
    return seen


def _targets(writes: list[Write]) -> set[str | None]:
    return {write.to or write.file for write in writes if write.op != "remove"}


def find_written(
    trace: Trace,
    out: str,
    layout: CheckpointFiles,
    *,
    before: Iterable[Version] = (),
    signalled: int | None = None,
) -> list[Save]:
    """In order. `before` are the files that the run found there, and `signalled` the update that SIGTERM followed."""
    last = len(trace.updates)
    seen = _first_seen(trace)
    for version in listing(out).items():
        seen.setdefault(version, (last, 0))
    for version in before:
        seen.pop(version, None)
    layout.learn_logs(trace, seen, out)
    if not layout.mains:
        layout.learn((Written(name, stamp[0], update) for (name, stamp), (update, _) in seen.items()), trace, out)
    saves: dict[int, Save] = {}
    for (name, stamp), (update, backwards) in sorted(seen.items(), key=lambda item: (item[1][0], item[0][1][1])):
        if layout.admits(name):
            save = saves.setdefault(update, Save(update, ""))
            save.files[name] = stamp[0]
            if layout.is_main(name):
                # A rank that waits for the writer may see the file only later in the step.
                save.main, save.pending = name, min(backwards, save.pending) if save.main else backwards
    for save in saves.values():
        if signalled and save.update >= signalled and not save.main:  # it may have a name of its own
            names = [name for name in save.files if not is_extra(name) and not is_text(os.path.join(out, name))]
            save.main = max(names, key=save.files.__getitem__, default="")
    return list(saves.values())
