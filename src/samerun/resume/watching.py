"""Following a folder from outside."""

import time
from collections import deque
from collections.abc import Callable

from samerun.launch.job import Job
from samerun.probe.folder import Stamp, Version, changes, listing

POLL_SECONDS = 0.002


class FolderWatcher:
    """Versions that come and go between two looks are missed."""

    def __init__(self, out: str, before: dict[str, Stamp] | None = None) -> None:
        self._out, self._due = out, 0.0
        self._seen = before or {}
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


def watch(
    job: Job, until: Callable[[], bool], before: dict[str, Stamp] | None = None, poll: float = 0.01
) -> tuple[bool, list[Version]]:
    """`job.wait(until)`, and the versions of files that the job wrote meanwhile. `before` are those that it found."""
    watcher = FolderWatcher(job.out, before)

    def look() -> bool:
        watcher.look()
        return until()

    reached = job.wait(look, poll=poll)
    watcher.look(now=True)
    return reached, watcher.versions
