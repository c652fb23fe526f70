"""One restart as the comparison of steps gets it, and the further runs that an experiment may start."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from samerun.launch.job import Job
from samerun.launch.workspace import Workspace
from samerun.probe.plan import Plan
from samerun.resume.lineage import Lineage
from samerun.resume.request import Request
from samerun.runs.inventory import Inventory
from samerun.traces.reader import Trace, read_trace


class Reruns:
    """Runs that are cut off after some updates. Making one copies `out` as the kill left it, into `at_kill`."""

    def __init__(self, space: Workspace, name: str, out: str, first: list[str], restart: list[str]) -> None:
        self.name, self.command = name, restart
        self._space, self._out, self._first = space, out, first
        self._names = (f"{name}-experiment-{number}" for number in itertools.count(1))
        self.at_kill = str(space.root / name / "at-kill")
        _copy(out, self.at_kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._space.discard(self.at_kill)

    def restart(self, plan: Plan, updates: int) -> Trace:
        """Restart once more from what the kill left. A run that crashes gives a short or empty trace."""
        with self.restarted(plan._replace(park=updates)) as job:
            return read_trace(job.trace)

    @contextlib.contextmanager
    def restarted(self, plan: Plan) -> Iterator[Job]:
        """The same, for as long as the plan says. Its files stay in `out` until the block ends."""
        # Checkpoints may hold their own paths, so the copy takes the place of the folder.
        aside = f"{self._out}-aside"
        os.rename(self._out, aside)
        try:
            _copy(self.at_kill, self._out)
            yield self._run(self.command, plan._replace(restart=True), self._out)
        finally:
            shutil.rmtree(self._out, ignore_errors=True)
            os.rename(aside, self._out)

    def straight(self, plan: Plan, updates: int) -> Trace:
        """Run from the start, in a fresh folder."""
        job = self._run(self._first, plan._replace(park=updates), None)
        self._space.discard(job.out)
        return read_trace(job.trace)

    def _run(self, command: list[str], plan: Plan, out: str | None) -> Job:
        with self._space.start(next(self._names), "an experiment", command, plan, out=out) as job:
            job.wait(job.all_parked)
        return job


def _copy(folder: str, to: str) -> None:
    def copy_plain_file(source: str, target: str) -> None:
        if os.path.isfile(source):  # not a socket or a pipe
            shutil.copy2(source, target)

    shutil.copytree(folder, to, symlinks=True, copy_function=copy_plain_file)


@dataclass(frozen=True, kw_only=True)
class Restart:
    request: Request
    straight: Trace
    lineage: Lineage
    trace: Trace
    offset: int
    """The update that it went on after."""
    pending: int
    """Backward passes that the next step had made when the checkpoint was saved."""
    inventory: Inventory
    reruns: Reruns
    proved: frozenset[str]
    """The causes that experiments after earlier kills have confirmed."""
    folder: Path
    """Its trace's."""
