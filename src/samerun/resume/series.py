"""The driver: start the job, kill it, restart it, and have each restart judged."""

import os
from dataclasses import dataclass

from samerun.core.report import Finding, blocked
from samerun.launch.job import Job, JobError
from samerun.probe.folder import Stamp, Version, changes, listing
from samerun.probe.plan import Plan
from samerun.resume import killing
from samerun.resume.contents import inventory
from samerun.resume.judge import RestartJudge
from samerun.resume.kills import Kill
from samerun.resume.lineage import Lineage
from samerun.resume.report import ATOMIC, NO_STEPS, Trial, crashed_restart, job_finding
from samerun.resume.request import AFTER_SAVE, DURING_SAVE
from samerun.resume.restart import Reruns
from samerun.resume.saved_state import SavedState
from samerun.resume.saves import find_written
from samerun.resume.stepless import Stepless
from samerun.resume.steps import Repeatability, cure_plan, measure_repeatability, partings
from samerun.resume.straight import Straight
from samerun.resume.watching import POLL_SECONDS, watch
from samerun.runs.straight import probe_failures
from samerun.traces.reader import Trace, read_trace

_REPEAT = "Find the line with `samerun repeat`, or seed the global generators with --deterministic."
_NO_REPEAT = "the job does not repeat, so its restart cannot be judged"


@dataclass
class _Restarted:
    job: Job
    trace: Trace
    stop: killing.Stop
    before: dict[str, Stamp]
    """The files that it found."""
    versions: list[Version]
    """The files that it wrote, as seen from outside."""
    crash: JobError | None
    """How a first try ended, before it touched the folder."""


class KillSeries:
    """Kills in a row, in one folder. Each restart is held against the process before it."""

    def __init__(self, straight: Straight, name: str, kills: list[Kill]) -> None:
        self._straight, self._name, self._kills = straight, name, kills

    def run(self) -> list[Trial]:
        straight = self._straight
        killed = killing.run_and_kill(straight, f"{self._name}-killed", self._kills[0])
        trace = read_trace(killed.job.trace)
        self._out, self._cut_short = killed.job.out, killed.cut_short
        try:
            trials = [self._by_checkpoints(straight.stepless)] if straight.stepless else self._by_steps(trace)
        finally:
            straight.space.discard(self._out)
            straight.space.discard(Plan(trace=str(killed.job.trace)).snapshot_folder)
        trials[0].unseen += killed.notes
        trials[0].findings += probe_failures(trace)
        return trials

    def _prepare(self, number: int, checkpoint: str | None) -> Reruns:
        request = self._straight.request
        command = request.restart_command(self._out, checkpoint)
        return Reruns(self._straight.space, f"{self._name}-restart-{number}", self._out, request.command, command)

    def _restart(self, reruns: Reruns, plan: Plan, following: Kill | None) -> _Restarted:
        """A crash that comes before the folder is touched may have nothing to do with it, and gets a second try."""
        straight, before, crash = self._straight, listing(self._out), None
        plan = plan._replace(restart=True)
        for name in (reruns.name, f"{reruns.name}-again"):
            with straight.space.start(name, "the restart", reruns.command, plan, out=self._out) as job:
                if straight.stepless:
                    reached, versions = watch(job, job.all_parked, before, POLL_SECONDS)
                    stop = killing.Stop(reached)
                else:
                    stop = (
                        killing.stop(straight, job, following) if following else killing.Stop(job.wait(job.all_parked))
                    )
                    versions = list(changes(before, listing(self._out)).items())
            trace = read_trace(job.trace)
            if not job.status or trace.ranks or trace.reads or versions:
                break
            crash = JobError(f"The restart {job.ending()} at its first try, and got further at a second.", job.tail())
        return _Restarted(job, trace, stop, before, versions, crash)

    def _by_checkpoints(self, saves: Stepless) -> Trial:
        straight, kill = self._straight, self._kills[0]
        path = saves.newest(listing(self._out), torn=kill.update if kill.mode == DURING_SAVE else None)
        trial = Trial(kill.title, [], {"kill": kill.mode, "checkpoint": path}, unseen=[NO_STEPS])
        with self._prepare(1, path) as reruns:
            restart = self._restart(reruns, Plan(), None)
            if restart.job.status:
                fix = ATOMIC if self._cut_short else None
                trial.findings.append(crashed_restart(restart.job, restart.trace, straight.request, fix))
                return trial
            finished = None if self._cut_short else kill.update
            saves.judge_resume_point(trial, restart.trace, restart.versions, restart.before, finished)
            if not trial.errors:
                SavedState(straight, self._out, reruns.at_kill, restart.trace.reads, fresh=True).judge_alone(trial)
        trial.findings += _troubles(restart)
        return trial

    def _by_steps(self, killed: Trace) -> list[Trial]:
        straight, first = self._straight, self._kills[0]
        written = find_written(killed, self._out, straight.layout, signalled=first.plan.terminate)
        lineage = Lineage(
            {rank: list(own) for rank, own in killed.ranks.items()}, killed.fetches, written, straight.background
        )
        if killed.ranks.keys() != straight.trace.ranks.keys():
            message = "The run to be killed made no step on some of the straight run's ranks."
            return [Trial(_NO_REPEAT, [blocked(message)])]
        if first.mode == AFTER_SAVE and not lineage.saves:
            message = "A second run had saved no such checkpoint by the step at which the first had."
            fix = "Save by the count of steps, under names that are the same in every run but for their numbers."
            return [Trial(_NO_REPEAT, [blocked(message, fix=fix)])]
        repeatability = measure_repeatability(straight.trace, killed, lineage, straight.request.ignored)
        if isinstance(repeatability, list):
            return [_no_repeat(repeatability)]
        trials = []
        for number in range(1, len(self._kills) + 1):
            trials.append(self._step_trial(number, lineage, repeatability))
            if trials[-1].verdict != "pass" or trials[-1].fields.get("ranks"):
                break
        return trials

    def _step_trial(self, number: int, lineage: Lineage, repeatability: Repeatability) -> Trial:
        straight, kill = self._straight, self._kills[number - 1]
        following = self._kills[number] if number < len(self._kills) else None
        newest = lineage.saves[-1] if lineage.saves else None
        start = newest.update if newest else 0
        if lineage.background and kill.mode == AFTER_SAVE:  # the killed process saw its save land some steps late
            start = min(start, kill.update)
        held = inventory(self._out, newest.files if newest else {})
        judge = RestartJudge(straight, lineage, repeatability, kill, self._cut_short, held)
        plan = following.after_restart(start) if following else Plan(park=self._limit(start))
        with self._prepare(number, self._checkpoint_to_name(judge)) as reruns:
            restart = self._restart(reruns, plan, following)
            self._cut_short = restart.stop.cut_short
            trial, offset = judge.verdict(restart.job, restart.trace, reruns, stopped=restart.stop.reached)
            if offset is None:
                return trial
            if errors := self._parts_anyway(trial, max(len(lineage), offset + 1)):
                return _no_repeat(errors)
            trial.findings += _troubles(restart)
            before, signalled = restart.before.items(), plan.terminate
            written = find_written(restart.trace, self._out, straight.layout, before=before, signalled=signalled)
            final = straight.saves[-1].update if straight.saves else 0
            saved_after = offset + max((save.update for save in written if save.main), default=0)
            if following and trial.verdict == "pass" and not trial.fields.get("ranks"):
                lineage.join(restart.trace, offset, written)
            elif restart.job.status != 0 or restart.stop.reached or not straight.whole:
                return trial
            elif straight.saves and saved_after != final and not straight.background:
                trial.unseen.append("the last checkpoints: the restart saves at other steps")
            elif written or offset < final:
                state = SavedState(straight, self._out, reruns.at_kill, restart.trace.reads, fresh=number == 1)
                state.judge(trial, drifted=lineage.drift is not None)
                if judge.compared and state.suspects and straight.request.confirm and "state" not in straight.proved:
                    plan = cure_plan(judge.compared, repeatability, state.suspects)._replace(park=self._limit(start))
                    with reruns.restarted(plan) as cured:
                        state.confirm(trial, cured)
        return trial

    def _checkpoint_to_name(self, judge: RestartJudge) -> str | None:
        """Whoever restarts a job by hand names the newest checkpoint that was finished, and is still there."""
        saves = judge.lineage.saves[-1:] + judge.finished if judge.finished else []
        for save in reversed(saves):
            path = self._straight.layout.path(save)
            if os.path.exists(os.path.join(self._out, path)):
                return path
        return None

    def _parts_anyway(self, trial: Trial, repeated: int) -> list[Finding]:
        """The findings of a second straight run that parts too. The killed run covered `repeated` updates only."""
        straight = self._straight
        errors = [error for error in trial.errors if error.cause != "checkpoint"]
        step = min((error.step or 0 for error in errors), default=0)
        if step <= straight.step(repeated) or not straight.whole or any(e.details.get("confirmed") for e in errors):
            return []
        found = partings(straight.trace, straight.second_trace(), straight.request.ignored)
        return found if found and (found[0].step or 0) <= step else []

    def _limit(self, start: int) -> int:
        """A restart that would never end is stopped once it has made more updates than the straight run."""
        straight = self._straight
        if straight.request.steps is None:
            return len(straight.trace.updates) + 1
        return max(straight.last_update_of(straight.step(start) + straight.request.steps) - start, 1)


def _troubles(restart: _Restarted) -> list[Finding]:
    """What rules out a pass. A first try that crashed may have cleared a lock that the kill left."""
    return probe_failures(restart.trace) + ([job_finding(restart.crash)] if restart.crash else [])


def _no_repeat(errors: list[Finding]) -> Trial:
    message = f"Two runs part at step {errors[0].step}, without any kill, so resuming is not to blame."
    causes = [Finding(cause=f.cause, severity="warning", message=f.message, step=f.step) for f in errors]
    return Trial(_NO_REPEAT, [blocked(message, fix=_REPEAT), *causes])
