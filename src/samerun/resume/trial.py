"""Starting the job, killing it and restarting it."""

import functools
import os
import time

from samerun.core.report import Finding, blocked
from samerun.launch.job import Job, JobError
from samerun.probe.folder import listing
from samerun.probe.plan import PARKED, SIGNALLED, Plan
from samerun.resume.contents import inventory
from samerun.resume.judge import Judge
from samerun.resume.kills import Kill
from samerun.resume.lineage import Lineage
from samerun.resume.report import Trial, job_finding
from samerun.resume.request import AFTER_SAVE, DURING_SAVE, SIGTERM
from samerun.resume.restart import Reruns
from samerun.resume.saves import find_written
from samerun.resume.steps import Noise, measure_noise, partings
from samerun.resume.straight import Straight
from samerun.runs.straight import probe_failures
from samerun.traces.reader import Trace, read_trace

_BACKGROUND_QUIET_SECONDS = 0.5
_REPEAT = "Find the line with `samerun repeat`, or seed the global generators with --deterministic."
_NO_REPEAT = "the job does not repeat, so its restart cannot be judged"


class Series:
    """Kills in a row. Each restart is held against the process before it."""

    def __init__(self, straight: Straight, name: str, kills: list[Kill]) -> None:
        self._straight, self._name, self._kills = straight, name, kills
        self._cut_short = False
        """Whether the last kill may have come in the middle of a save."""

    def run(self) -> list[Trial]:
        straight, kill = self._straight, self._kills[0]
        title = f"the run to be killed at step {straight.step(kill.update)}"
        # No kill has come yet, so a failure here says nothing about resuming.
        failures = []
        for name in (f"{self._name}-killed", f"{self._name}-killed-again"):
            with straight.space.start(name, title, straight.request.command, kill.plan) as job:
                if self._stop(job, kill):
                    break
            failures.append(f"why a first try of {title} {job.ending()}: {''.join(job.tail()[-1:])}")
        else:
            raise JobError(f"{title} {job.ending()} before it got there, unlike the straight run", job.tail())
        self._killed_folder = job.trace
        try:
            trials = self._restarts(read_trace(job.trace), job.out)
        finally:
            straight.space.discard(job.out)
        trials[0].unseen += failures
        return trials

    def _stop(self, job: Job, kill: Kill) -> bool:
        """Wait until the job is where it is to be killed. False if it ends before that."""
        ranks = len(self._straight.trace.ranks)
        if kill.mode == SIGTERM:
            job.wait(lambda: len(job.marked(SIGNALLED)) >= ranks)
            deadline = time.monotonic() + self._straight.request.grace
            self._cut_short = job.wait(lambda: job.all_parked(ranks) or time.monotonic() > deadline)
            return bool(job.marked(SIGNALLED))
        self._cut_short = kill.mode == DURING_SAVE
        reached = job.wait(lambda: bool(job.marked(PARKED)) if self._cut_short else job.all_parked(ranks))
        job.settle(quiet=_BACKGROUND_QUIET_SECONDS if self._straight.trace.background else 0)
        return reached

    def _restarts(self, killed: Trace, out: str) -> list[Trial]:
        written = find_written(killed, out, self._straight.layout, signalled=self._kills[0].plan.terminate)
        lineage = Lineage(killed.ranks, killed.fetches, written, killed.background)
        noise = self._measure_noise(killed, lineage)
        if isinstance(noise, list):
            return [Trial(_NO_REPEAT, noise)]
        trials = []
        for place, (kill, following) in enumerate(zip(self._kills, [*self._kills[1:], None], strict=True), 1):
            trials.append(self._restart(f"{self._name}-restart-{place}", out, lineage, noise, kill, following))
            trials[-1].findings += probe_failures(killed)
            if trials[-1].verdict != "pass":
                break
        return trials

    def _measure_noise(self, killed: Trace, lineage: Lineage) -> Noise | list[Finding]:
        """Up to the kill, this is a second straight run. Findings say that the job does not repeat."""
        straight = self._straight
        if killed.ranks.keys() != straight.trace.ranks.keys():
            return [blocked("The run to be killed made no step on some of the straight run's ranks.")]
        if self._kills[0].mode == AFTER_SAVE and not lineage.saves:
            fix = "Save by the count of steps, under names that are the same in every run but for their numbers."
            return [blocked("A second run had saved no such checkpoint by the step at which the first had.", fix=fix)]
        noise = measure_noise(straight.trace, killed, lineage, straight.request.ignored)
        return _parting(noise) if isinstance(noise, list) else noise

    def _restart(
        self, name: str, out: str, lineage: Lineage, noise: Noise, kill: Kill, following: Kill | None
    ) -> Trial:
        straight = self._straight
        newest = lineage.saves[-1] if lineage.saves else None
        start = newest.update if newest else 0
        finished = lineage.saves
        if self._cut_short and newest and newest.update >= kill.update:
            finished = finished[:-1]
        # Whoever restarts a job by hand names a checkpoint that was finished.
        paths = [straight.layout.path(save) for save in [*lineage.saves[-1:] * bool(finished), *finished]]
        named = next((path for path in reversed(paths) if os.path.exists(os.path.join(out, path))), None)
        command, before = straight.request.restart_command(out, named), listing(out)
        reruns = Reruns(straight.space, name, out, straight.request.command, command)
        held = inventory(out, newest.files if newest else {})
        judge = Judge(straight, lineage, noise, kill, self._cut_short, held, reruns, self._killed_folder)
        plan = following.after_restart(start) if following else Plan(park=self._limit(start))
        plan = plan._replace(restart=True)
        crash = None
        for attempt in ("", "-again"):
            with straight.space.start(name + attempt, "the restart", command, plan, out=out) as job:
                parked = functools.partial(job.all_parked, len(lineage.ranks))
                stopped = self._stop(job, following) if following else job.wait(parked)
            restart = read_trace(job.trace)
            # A crash that came before the checkpoint was touched may have nothing to do with it.
            if not job.status or restart.ranks or restart.reads or restart.writes:
                break
            crash = JobError(f"The restart {job.ending()} at its first try, and got further at a second.", job.tail())
        trial, offset = judge.verdict(job, restart, stopped=stopped, last=following is None)
        self._killed_folder = job.trace
        straight.space.discard(reruns.at_kill)
        if offset is None:
            return trial
        if parting := self._parts_anyway(trial, max(len(lineage), offset + 1)):
            return Trial(_NO_REPEAT, parting)
        if crash:  # or it may: the first try may have cleared a lock that the kill left
            trial.findings.append(job_finding(crash))
        written = find_written(restart, out, straight.layout, before=before.items(), signalled=plan.terminate)
        final = straight.saves[-1].update if straight.saves else 0
        if following and trial.verdict == "pass":
            lineage.join(restart, offset, written)
        elif job.status == 0 and not stopped and straight.whole and (written or offset < final):
            saved_after = offset + max((save.update for save in written if save.main), default=0)
            straight.judge_last_checkpoint(trial, out, restart, saved_after, drifted=lineage.drift is not None)
        return trial

    def _parts_anyway(self, trial: Trial, repeated: int) -> list[Finding]:
        """The killed run showed only that `repeated` updates repeat. A later departure may come without a kill too."""
        straight = self._straight
        step = min((error.step or 0 for error in trial.errors if error.cause != "checkpoint"), default=0)
        if step <= straight.step(repeated) or not straight.whole:
            return []
        second = read_trace(straight.second[0])
        errors = partings(straight.trace, second, straight.request.ignored)
        return _parting(errors) if errors and (errors[0].step or 0) <= step else []

    def _limit(self, start: int) -> int:
        """A restart that would never end is stopped once it has made more updates than the straight run."""
        straight = self._straight
        if straight.request.steps is None:
            return len(straight.trace.updates) + 1
        return max(straight.last_update_of(straight.step(start) + straight.request.steps) - start, 1)


def _parting(errors: list[Finding]) -> list[Finding]:
    message = f"Two runs part at step {errors[0].step}, without any kill, so resuming is not to blame."
    causes = [Finding(cause=f.cause, severity="warning", message=f.message, step=f.step) for f in errors]
    return [blocked(message, fix=_REPEAT), *causes]
