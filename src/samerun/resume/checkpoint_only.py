"""A job in which the probe sees no step, such as JAX's: it is killed by its files, and judged by its checkpoints.

If it writes them from Python, the probe stops it at an exact write. Otherwise its folder is watched from outside.
"""

import re
from typing import NamedTuple

from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.report import Finding, blocked
from samerun.launch.job import Job, JobError
from samerun.probe.folder import Stamp, listing
from samerun.probe.plan import PARKED, MidSaveKill, Plan
from samerun.resume import writes
from samerun.resume.entries import describe, lost_state
from samerun.resume.kills import tears
from samerun.resume.report import ATOMIC, IGNORED, NO_STEPS, Trial, crashed_restart
from samerun.resume.request import AFTER_SAVE, DURING_SAVE, SIGTERM
from samerun.resume.saves import Save, Written
from samerun.resume.straight import Straight
from samerun.resume.watching import Version, Watcher
from samerun.saves.families import family
from samerun.saves.names import is_temporary
from samerun.traces.reader import Trace, read_trace
from samerun.traces.records import Write

_VERBS = {AFTER_SAVE: "killed after", DURING_SAVE: "killed in the save after", SIGTERM: "sent SIGTERM after"}
_ALL_STATE = "Save and load all that a step depends on: the optimizer's state, the random state, the place in the data."
_POLL_SECONDS = 0.002


class _Place(NamedTuple):
    finished: int
    """How many saves."""
    mid_save: MidSaveKill | None = None
    words: str = ""


class CheckpointOnly:
    def __init__(self, straight: Straight) -> None:
        self._straight, self._request, self._layout = straight, straight.request, straight.layout
        self._writes = _busiest(straight.trace)
        self._sizes = {name: stamp[0] for name, stamp in straight.versions}
        largest = {family(name): size for name, size in sorted(self._sizes.items(), key=lambda item: item[1])}
        written = list(filter(None, writes.final_names(self._writes)))
        known = set(map(family, written))
        seen = [name for name, _ in straight.versions if family(name) not in known]
        files = [Written(name, largest.get(family(name), 0)) for name in written + seen]
        self._layout.learn(files, straight.trace, straight.out)
        self._starts = writes.save_starts(self._writes, self._layout)
        self._total = len(self._starts) or self._count(straight.versions)

    def run(self) -> list[Trial]:
        if self._request.after or self._request.steps or self._request.kills > 1:
            raise UsageError("no optimizer step was seen, so --after, --steps and --kills cannot be used")
        if self._total < 2:
            message = "No optimizer step was seen, and the job does not save checkpoints to be killed between."
            fix = "Let it save at least twice into {out}, which is also in $SAMERUN_OUT."
            return [Trial("there is nothing to compare", [blocked(message, fix=fix)])]
        trials = []
        for number, place in enumerate(self._places(), 1):
            trials.append(self._trial(f"kill-{number}", place))
            if trials[-1].verdict != "pass":
                break
        return trials

    def _places(self) -> list[_Place]:
        middle = self._total // 2
        if self._request.kill == DURING_SAVE:
            if not self._starts:
                raise UsageError("no optimizer step was seen, so --kill during-save needs saves made from Python")
            start, end = [*self._starts, len(self._writes)][middle : middle + 2]
            own = self._writes[start:end]
            sizes = {name: self._sizes.get(name, 2) for name in writes.final_names(own) if name}
            return [_Place(middle, mid_save, f" ({where})") for mid_save, where in tears([own], sizes, 0, start)]
        if not self._starts or self._request.kill == SIGTERM:
            return [_Place(max(self._total // 3, 1))]
        counts = dict.fromkeys([middle, min(middle + 1, self._total - 1)])
        return [_Place(count, MidSaveKill(0, self._writes[0].rank, self._starts[count] + 1)) for count in counts]

    def _trial(self, name: str, place: _Place) -> Trial:
        space, request = self._straight.space, self._request
        out = self._kill(f"{name}-killed", place)
        before = listing(out)
        path = self._newest(before, place)
        title = f"{_VERBS[request.kill]} checkpoint {place.finished} of {self._total}{place.words}"
        trial = Trial(title, [], {"kill": request.kill, "checkpoint": path}, unseen=[NO_STEPS])
        watcher = Watcher(out)
        with space.start(
            f"{name}-restart-1", "the restart", request.restart_command(out, path), Plan(), out=out
        ) as job:
            job.wait(lambda: watcher.look() and False, poll=_POLL_SECONDS)
        watcher.look(now=True)
        trace = read_trace(job.trace)
        if job.status:
            trial.findings = [crashed_restart(job, trace, request, ATOMIC if request.kill == DURING_SAVE else None)]
        else:
            trial.findings = self._provenance(trial, trace, watcher, place, before)
            if not trial.errors:
                trial.findings += self._last_checkpoint(trial, out, trace)
        space.discard(out)
        return trial

    def _kill(self, name: str, place: _Place) -> str:
        with self._straight.space.start(
            name, "the run to be killed", self._request.command, Plan(mid_save=place.mid_save)
        ) as job:
            watcher = Watcher(job.out)
            due = (lambda: bool(job.marked(PARKED))) if place.mid_save else (lambda: self._is_due(job, watcher, place))
            if not job.wait(due, poll=_POLL_SECONDS):
                fix = "A job that the probe cannot stop must take longer between its checkpoints."
                raise JobError(f"{job.title} {job.ending()} before it could be killed", job.tail(), fix=fix)
            if place.mid_save:
                job.settle(quiet=0.2)
            elif self._count(watcher.versions) >= self._total:
                raise JobError(f"{job.title} had saved its last checkpoint before it could be killed", job.tail())
            elif self._request.kill == SIGTERM:
                job.terminate(self._request.grace)
        return job.out

    def _is_due(self, job: Job, watcher: Watcher, place: _Place) -> bool:
        if watcher.look() or self._count(watcher.versions) < place.finished or not self._ends_a_save(watcher):
            return False
        # Held still, the job cannot begin another save between our look and the kill.
        busy = any(map(self._layout.admits, job.writing(job.tree.freeze())))
        busy = busy or watcher.look(now=True) or any(map(is_temporary, listing(job.out)))
        if busy or self._request.kill == SIGTERM:
            job.tree.thaw()
        return not busy

    def _ends_a_save(self, watcher: Watcher) -> bool:
        """Whether the last file written is of the kind with which the straight run's saves end."""
        theirs, ours = (
            [family(name) for name, _ in versions if self._layout.admits(name)]
            for versions in (self._straight.versions, watcher.versions)
        )
        recurring = [kind for kind in theirs if theirs.count(kind) > 1]
        return bool(ours) and ours[-1] == (recurring or theirs)[-1]

    def _count(self, versions: list[Version]) -> int:
        """Saves, as the folder showed them."""
        mains = [(name, stamp[0]) for name, stamp in versions if self._layout.is_main(name)]
        names, largest = {name for name, _ in mains}, max((size for _, size in mains), default=0)
        return len(names) if len(names) > 1 else sum(2 * size > largest for _, size in mains)

    def _newest(self, files: dict[str, Stamp], place: _Place) -> str | None:
        mains = [name for name in files if self._layout.is_main(name)]
        mains.sort(key=lambda name: (files[name][1], words.natural(name)))
        if self._request.kill == DURING_SAVE and len(mains) > place.finished:
            mains.pop()
        if not mains:
            return None
        company = [name for name in files if re.findall(r"\d+", name)[:1] == re.findall(r"\d+", mains[-1])[:1]]
        return self._layout.path(Save(0, mains[-1], dict.fromkeys(company, 0)))

    def _provenance(
        self, trial: Trial, trace: Trace, watcher: Watcher, place: _Place, before: dict[str, Stamp]
    ) -> list[Finding]:
        """A restart from scratch ends in the same state, so there must be evidence that it was not one."""
        layout, kill = self._layout, self._request.kill
        mains = list(dict.fromkeys(name for name, _ in self._straight.versions if layout.is_main(name)))
        if self._starts:
            saved = self._total * writes.main_writes(_busiest(trace), layout) / writes.main_writes(self._writes, layout)
            scratch, countable = saved >= self._total, True
        else:
            saved, countable = 0, len(mains) > 1 and mains[0] in before
            scratch = len(mains) > 1 and mains[0] in dict(watcher.versions)
        if scratch:
            message = "The restart trains from scratch: it writes the first checkpoint again."
            return [Finding(cause="checkpoint", message=message, fix=ATOMIC if kill == DURING_SAVE else IGNORED)]
        if kill == AFTER_SAVE and saved > self._total - place.finished:
            message = "The restart does not go on from the newest checkpoint: it writes that one again."
            return [Finding(cause="checkpoint", message=message, fix="Pick the newest checkpoint by its number.")]
        if read := [name for name in trace.reads if name in before and layout.is_main(name)]:
            trial.fields["evidence"] = f"it read {read[0]}"
        elif countable:
            trial.fields["evidence"] = "it did not write the earlier checkpoints again"
        else:
            message = "Nothing shows that the restart went on from the checkpoint, and not from scratch."
            return [blocked(message, fix="Give each checkpoint a name of its own.")]
        return []

    def _last_checkpoint(self, trial: Trial, out: str, restart: Trace) -> list[Finding]:
        straight = self._straight
        found = straight.compare_with(out, restart)
        found.excuse(lambda entry: entry.is_incidental and entry.name in straight.unrepeatable)
        if noisy := [entry for entry in found.different if entry.name in straight.unrepeatable]:
            message = f"Two straight runs end differently too, in {describe(noisy)}, so the restart cannot be judged."
            return [blocked(message, fix="Seed the job, or try --deterministic. Leave a clock out with --ignore.")]
        if lost := found.different:
            # By the end, whatever was lost has changed everything downstream of it.
            causes = {entry.cause for entry in lost}
            cause = "rng" if "rng" in causes else "unknown" if "weights" in causes or len(causes) > 1 else lost[0].cause
            return [lost_state(cause, lost, _ALL_STATE)]
        if not found.is_whole:
            names = words.some(found.skipped) or "the last checkpoints"
            message = f"Cannot compare {names}: empty, unreadable, or written by one run only."
            return [blocked(message, fix="Name the checkpoints with --checkpoint.")]
        trial.unseen += found.not_covered()
        trial.fields["last_checkpoint"] = "hold the same state"
        trial.covered = f"the last checkpoints: {words.some(found.compared)}"
        return []


def _busiest(trace: Trace) -> list[Write]:
    return max(trace.writes, key=len, default=[])
