"""Following a folder from outside."""

import time
from collections import deque

from samerun.probe.folder import Stamp, changes, listing

POLL_SECONDS = 0.002
Version = tuple[str, Stamp]


class Watcher:
    """Versions that come and go between two looks are missed."""

    def __init__(self, out: str) -> None:
        self._out, self._due = out, 0.0
        self._seen = listing(out)
        self._costs = deque([0.0], maxlen=5)
        self.versions: list[Version] = []

    def look(self, *, now: bool = False) -> bool:
        """Whether anything changed. A large folder is looked at less often, unless `now`."""
        if (started := time.monotonic()) < self._due and not now:
            return False
        before, self._seen = self._seen, listing(self._out)
        # On a busy machine one look can stall. Resting for twenty times that would miss whole saves.
        self._costs.append(time.monotonic() - started)
        self._due = started + 20 * min(self._costs)
        changed = sorted(changes(before, self._seen).items(), key=lambda version: version[1][1])
        self.versions += changed
        return bool(changed)
