"""What a trainer itself says of its saves: tracker files, and markers of a save in progress."""

import posixpath
import re
from decimal import Decimal
from typing import NamedTuple

from samerun import storage
from samerun.formats.unfinished import missing_ranks
from samerun.saves import names
from samerun.saves.folder import RunFolder
from samerun.saves.series import Save, SaveSeries

# `latest` (DeepSpeed), `latest_checkpointed_iteration.txt` (Megatron, verl), `last_checkpoint` (mmengine,
# detectron2) and their like. Each is written after the save that it names.
_TRACKER = re.compile(r"(last|latest)([-_][a-z_]+)?(\.txt)?", re.IGNORECASE)
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_LARGEST_TRACKER_BYTES = 4096


class Tracker(NamedTuple):
    name: str
    text: str
    """A step, or the name of a save."""

    def names_save(self, save: Save) -> bool:
        if self.step is not None and save.step:
            return save.step.number == self.step
        return any(entry.name == self.text for entry in save.entries)

    @property
    def step(self) -> Decimal | None:
        return Decimal(self.text) if self.text.isdecimal() else None


def read_trackers(run: RunFolder) -> list[Tracker]:
    trackers = []
    for name in filter(_TRACKER.fullmatch, run.files):
        size = sum(file.size for file in run.listing(name).values())
        if 0 < size < _LARGEST_TRACKER_BYTES:
            text = storage.open_store(run.path(name)).read(name).decode(errors="replace")
            trackers.append(Tracker(name, posixpath.basename(text.strip().rstrip("/"))))
    return trackers


def why_untracked(save: Save, series: SaveSeries, trackers: list[Tracker]) -> str | None:
    """The reason, if a tracker names a save before this one."""
    for tracker in trackers:
        if tracker.names_save(save):
            continue
        # Another file's number may count something else, so it must be the step of a save that is there.
        step = tracker.step if tracker.name == _MEGATRON_TRACKER else None
        is_ahead = step is not None and save.step is not None and save.step.number > step
        if is_ahead or any(map(tracker.names_save, series.before(save))):
            return f"{tracker.name}, which the trainer writes after each save, names {tracker.text}"
    return None


def why_unfinished(run: RunFolder, save: Save) -> str | None:
    """The reason, if the names of a save, or of markers in or beside it, show that it is not finished."""
    for entry in save.entries:
        if entry.is_temporary:
            return "its name marks it as temporary" if entry.name == save.name else f"{entry.name} was never renamed"
    ranks = [names.rank_of(entry.name) for entry in save.entries]
    absent = missing_ranks({rank for rank in ranks if rank is not None})
    if absent:
        return f"the file of rank {absent[0]} is missing"
    marker = _marker_beside(run, save) or _marker_within(run, save)
    return f"{marker} marks it as unfinished" if marker else None


def _marker_beside(run: RunFolder, save: Save) -> str | None:
    """NeMo's `x-unfinished` stands for the folder `x`, or for `x.ckpt`."""
    own = {entry.name for entry in save.entries}
    own |= {posixpath.splitext(name)[0] for name in own if name.endswith((".ckpt", ".pt", ".pth", ".nemo"))}
    for name in run.files:
        marked = names.marked_unfinished(name)
        if marked is not None and marked.removeprefix(".") in own:
            return name
    return None


def _marker_within(run: RunFolder, save: Save) -> str | None:
    for entry in save.entries:
        inside = run.listing(entry.name) if entry.is_folder else {}
        for name in inside:
            if "/" not in name and names.marked_unfinished(name) in ("", "save", "checkpoint"):
                return name
    return None
