"""A run's folder: its series of saves, and what is known of each save's files."""

import os
from typing import NamedTuple

from samerun import storage
from samerun.core.errors import NotFoundError
from samerun.saves.contents import SaveContents, read_contents
from samerun.saves.series import Save, SaveSeries, find_series
from samerun.seals import is_ours
from samerun.storage import Location

_MOST_SLOTS = 10


class SavedFile(NamedTuple):
    size: int
    time: float | None
    """When it was last written. None for a URL."""


class RunFolder:
    """Lists the folder at once, and reads a save's files only when asked. A read that fails raises ReadError."""

    def __init__(self, location: Location, pattern: str | None = None) -> None:
        self.location = location
        self.folders, self.files = storage.subfolders_and_files(location)
        self.series = find_series(self.folders, self.files, pattern)
        self._contents: dict[str, SaveContents] = {}
        self._listings: dict[str, dict[str, SavedFile]] = {}
        for series in self.series:
            self._order_slots(series)

    def path(self, name: str) -> str:
        return storage.join(self.location, name)

    def display(self, name: str = "") -> str:
        """The path of an entry, or of the folder, as reports show it."""
        return storage.display(self.path(name) if name else self.location)

    def contents(self, name: str) -> SaveContents:
        if name not in self._contents:
            self._contents[name] = read_contents(self.path(name))
        return self._contents[name]

    def listing(self, name: str) -> dict[str, SavedFile]:
        """All files within an entry, but for seals. An entry that is a file has one, named ""."""
        if name not in self._listings:
            self._listings[name] = self._list(name)
        return self._listings[name]

    def written(self, save: Save) -> float | None:
        """When a save's largest file was written. A folder's own time changes whenever a file is added to it."""
        files = self.listing(save.name).values()
        return max(files, key=lambda file: file.size).time if files else None

    def _order_slots(self, series: SaveSeries) -> None:
        """Order a few low-numbered saves by their stored steps: `ckpt_0.pt` and `ckpt_1.pt` may take turns."""
        steps = [save.step for save in series.saves if save.step and save.step.unit not in ("step", "epoch")]
        if not 1 < len(steps) <= _MOST_SLOTS or steps[0].number > len(steps):
            return
        stored = {save: self.contents(save.name) for save in series.saves}
        if all(contents.step is not None for contents in stored.values() if contents.shapes):
            # One that cannot be read comes first, so that the report tells of it.
            series.saves.sort(key=lambda save: (not stored[save].shapes, stored[save].step or 0), reverse=True)

    def _list(self, name: str) -> dict[str, SavedFile]:
        try:
            store = storage.open_store(self.path(name))
        except NotFoundError:  # A dangling link, or a save that the trainer has just pruned.
            return {}
        sizes = {"": store.size(next(iter(store.files())))} if store.single else store.files()
        return {inner: SavedFile(size, self._time(name, inner)) for inner, size in sizes.items() if not is_ours(inner)}

    def _time(self, name: str, inner: str) -> float | None:
        path = self.path(f"{name}/{inner}" if inner else name)
        if storage.is_url(path):
            return None
        try:
            return os.stat(path.removeprefix("file://")).st_mtime
        except OSError:
            return None
