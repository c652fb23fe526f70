"""The straight run, which all else is held against."""

import bisect
import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from samerun.launch.job import Job
from samerun.launch.workspace import Workspace
from samerun.probe.plan import Plan
from samerun.resume.contents import is_within
from samerun.resume.outputs import KeyDifference, compare_outputs
from samerun.resume.request import Request
from samerun.resume.saves import CheckpointFiles, Save, find_written
from samerun.resume.stepless import Stepless
from samerun.resume.watching import watch
from samerun.resume.writes import saves_in_background
from samerun.saves.families import family
from samerun.traces.reader import Trace, read_trace, step_numbers

T = TypeVar("T")


@dataclass
class Straight:
    request: Request
    space: Workspace
    job: Job
    trace: Trace
    layout: CheckpointFiles
    whole: bool
    """Whether it ran to its own end."""
    written: list[Save]
    stepless: Stepless | None
    """In place of `written`, if the probe saw no step."""
    proved: set[str] = field(default_factory=set)
    """The causes that experiments have confirmed so far."""
    _results: dict[str, Any] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def out(self) -> str:
        return self.job.out

    @functools.cached_property
    def saves(self) -> list[Save]:
        return [save for save in self.written if save.main]

    @functools.cached_property
    def background(self) -> bool:
        return saves_in_background(self.trace, self.layout, self.out)

    @functools.cached_property
    def steps(self) -> list[int]:
        return [0, *step_numbers(self.trace.updates)]

    def step(self, update: int) -> int:
        return self.steps[min(update, len(self.steps) - 1)]

    def last_update_of(self, step: int) -> int:
        return bisect.bisect(self.steps, step) - 1

    def horizon(self) -> int:
        """Kills come before this update. With --steps it does not depend on how far the run happened to get."""
        if self.request.steps is None or (last := _last_kill(self.request, self.saves, self.steps)) is None:
            return len(self.trace.updates)
        return self.last_update_of(last + 3)

    @functools.cached_property
    def files(self) -> list[str]:
        """The name of each file that it wrote, in order, and as often as it was written."""
        return self.stepless.files if self.stepless else [name for save in self.written for name in save.files]

    def still_has(self, name: str) -> bool:
        """True if the file or folder is there as it was first written."""
        times = Counter(file for file in self.files if is_within(file, name))
        return set(times.values()) == {1} and os.path.exists(os.path.join(self.out, name))

    def writes_in_mid_run(self, name: str) -> bool:
        """False for a kind of file or folder that is written only at the end."""
        return any(is_within(kind, family(name)) for kind in self._mid_run_families)

    @functools.cached_property
    def _mid_run_families(self) -> set[str]:
        if self.stepless:
            return self.layout.mains | self.stepless.mid_run_families()
        earlier = [save for save in self.written if save.update < len(self.trace.updates)]
        return self.layout.mains | {family(name) for save in earlier for name in save.files}

    def once(self, name: str, run: Callable[[], T]) -> T:
        """The result of a further run, which is made only for the first trial that asks."""
        with self._lock:
            if name not in self._results:
                self._results[name] = run()
            return cast(T, self._results[name])

    def second_trace(self) -> Trace:
        return read_trace(self.once("second", self._run_again)[0].trace)

    def differs_without_a_kill(self, difference: KeyDifference) -> bool:
        """True if the key differs between the last checkpoints of two straight runs too."""
        return difference.name in self.clocks()

    def clocks(self) -> set[tuple[str, str]]:
        """The names of all such differences."""
        return self.once("second", self._run_again)[1]

    def _run_again(self) -> tuple[Job, set[tuple[str, str]]]:
        job = self.space.complete("straight-2", "a second straight run", self.request.command)
        found = compare_outputs(self.out, job.out, self.request.ignored, self.layout)
        self.space.discard(job.out)
        return job, {difference.name for difference in found.different}


def run_straight(request: Request, space: Workspace) -> Straight:
    with space.start("straight", "the straight run", request.command, Plan()) as job:
        due = time.monotonic()

        def enough() -> bool:
            nonlocal due
            if request.steps is None or (now := time.monotonic()) < due:
                return False
            answer = _has_enough(job, request)
            due = now + 0.1 + 10 * (time.monotonic() - now)
            return answer

        stopped, versions = watch(job, enough)
    job.require_success()
    trace, layout = read_trace(job.trace), CheckpointFiles(request.glob)
    if not stopped:
        layout.learn_lasting(job.out)
    written = find_written(trace, job.out, layout) if trace.ranks else []
    stepless = None if trace.ranks else Stepless(trace, versions, layout, job.out)
    return Straight(request, space, job, trace, layout, not stopped, written, stepless)


def _last_kill(request: Request, saves: list[Save], steps: list[int]) -> int | None:
    """With --steps, the last step at which a kill may come: one of the first few checkpoints, unless it is given."""
    if request.after and request.kills == 1:
        return max(request.after)
    saved = [steps[save.update] for save in saves if save.main and 0 < save.update < len(steps) - 1]
    saved = [step for step in saved if step >= max(request.after, default=0)]
    wanted = request.kills + (0 if request.after else 2)
    return saved[wanted - 1] if len(saved) >= wanted else None


def _has_enough(job: Job, request: Request) -> bool:
    trace = read_trace(job.trace)
    steps = [0, *step_numbers(trace.updates)]
    last = _last_kill(request, find_written(trace, job.out, CheckpointFiles(request.glob)), steps)
    return last is not None and steps[-1] > last + (request.steps or 0) + 4
