"""The straight run, which all else is held against."""

import bisect
import functools
import os
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from samerun.core import words
from samerun.launch.job import Job
from samerun.launch.workspace import Workspace
from samerun.probe.plan import Plan
from samerun.resume.contents import is_text
from samerun.resume.entries import lost_state
from samerun.resume.outputs import Outputs, compare_outputs
from samerun.resume.report import Trial
from samerun.resume.request import Request
from samerun.resume.saves import Layout, Save, find_saves
from samerun.resume.watching import Version, Watcher
from samerun.resume.writes import final_names
from samerun.runs.walk import ORDER
from samerun.saves.families import family
from samerun.traces.reader import Trace, read_trace, step_numbers

_LOAD_IT = "Load this from the checkpoint too. If it may differ, leave it out with --ignore."


@dataclass
class Straight:
    request: Request
    space: Workspace
    out: str
    trace: Trace
    layout: Layout
    saves: list[Save]
    whole: bool
    """Whether it ran to its own end."""
    versions: list[Version]
    """The files that were seen from outside, in order."""
    proved: set[str] = field(default_factory=set)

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

    @property
    def unrepeatable(self) -> set[tuple[str, str]]:
        """What differs in the last checkpoints of two straight runs too."""
        return self.second[1]

    @functools.cached_property
    def second(self) -> tuple[Path, set[tuple[str, str]]]:
        """A second straight run's trace, and what differs in its last checkpoints. Asking costs a run."""
        again = self.space.complete("straight-2", "a second straight run", self.request.command)
        found = compare_outputs(self.out, again.out, self.request.ignored, self.layout)
        self.space.discard(again.out)
        return again.trace, {entry.name for entry in found.different}

    def compare_with(self, out: str, restart: Trace) -> Outputs:
        """Of a file that is written only at the end, such as a summary of the process's work, only tensors count."""
        written = [name for writes in self.trace.writes for name in final_names(writes) if name]
        times = Counter(map(family, written)) | Counter(family(name) for name, stamp in set(self.versions) if stamp[0])
        kinds = {kind for kind in times if times[kind] > 1} | self.layout.mains
        kinds |= {family(name) for save in self.saves if save.update < len(self.trace.updates) for name in save.files}
        read = set(map(family, restart.reads))

        def recurs(unit: str) -> bool:
            return unit == "." or any(f"{kind}/".startswith(f"{family(unit)}/") for kind in kinds)

        def is_diary(unit: str) -> bool:
            return bool(read) and family(unit) not in read and is_text(os.path.join(self.out, unit))

        found = compare_outputs(self.out, out, self.request.ignored, self.layout)
        found.minor = [unit for unit in found.skipped if not recurs(unit) or is_diary(unit)]
        found.skipped = [unit for unit in found.skipped if unit not in found.minor]
        found.excuse(lambda entry: entry.kind != "tensor" and not recurs(entry.file))
        found.excuse(lambda entry: entry.is_status and family(entry.file) not in read)
        found.excuse(lambda entry: entry.is_argument and self.request.restart != self.request.command)
        return found

    def judge_last_checkpoint(self, trial: Trial, out: str, restart: Trace, saved_after: int, *, drifted: bool) -> None:
        """This finds state that the job saves, but that neither the probe sees nor any step depends on."""
        if self.saves and saved_after != self.saves[-1].update and not self.trace.background:
            trial.unseen.append("the last checkpoints: the restart saves at other steps")
            return
        found = self.compare_with(out, restart)
        found.excuse(lambda entry: entry.shows_in_steps)
        if judged := [
            entry for entry in found.different if not trial.errors and (entry.is_beyond_rounding or not drifted)
        ]:
            found.excuse(lambda entry: entry.name in self.unrepeatable)
            lost = [entry for entry in judged if entry.name not in self.unrepeatable]
            for cause in sorted({entry.cause for entry in lost}, key=ORDER.index):
                trial.findings.append(lost_state(cause, [entry for entry in lost if entry.cause == cause], _LOAD_IT))
        if found.compared:
            state = (
                f"differ in {words.count(len(found.different), 'key')}" if found.different else "hold the same state"
            )
            explained = bool(found.different) and drifted and not trial.errors
            trial.fields["last_checkpoint"] = state + ", as the drift explains" * explained
        if not trial.errors:
            trial.unseen += found.not_covered()


def _last_kill(request: Request, saves: list[Save], steps: list[int]) -> int | None:
    """With --steps, the last step at which a kill may come: one of the first few checkpoints, unless it is given."""
    if request.after and request.kills == 1:
        return max(request.after)
    saved = [steps[save.update] for save in saves if 0 < save.update < len(steps) - 1]
    saved = [step for step in saved if step >= max(request.after, default=0)]
    wanted = request.kills + (0 if request.after else 2)
    return saved[wanted - 1] if len(saved) >= wanted else None


def _has_enough(job: Job, request: Request) -> bool:
    trace = read_trace(job.trace)
    steps = [0, *step_numbers(trace.updates)]
    last = _last_kill(request, find_saves(trace, job.out, Layout(request.glob)), steps)
    return last is not None and steps[-1] > last + (request.steps or 0) + 4


def run_straight(request: Request, space: Workspace) -> Straight:
    with space.start("straight", "the straight run", request.command, Plan()) as job:
        watcher, due = Watcher(job.out), time.monotonic()

        def enough() -> bool:
            nonlocal due
            watcher.look()
            if request.steps is None or (now := time.monotonic()) < due:
                return False
            answer = _has_enough(job, request)
            due = now + 0.1 + 10 * (time.monotonic() - now)
            return answer

        whole = not job.wait(enough)
    watcher.look(now=True)
    job.require_success()
    trace, layout = read_trace(job.trace), Layout(request.glob)
    saves = find_saves(trace, job.out, layout) if trace.ranks else []
    return Straight(request, space, job.out, trace, layout, saves, whole, watcher.versions)
