"""One trial: start the job, kill it, restart it, and judge the restart."""

import os
import time
from dataclasses import dataclass, field
from typing import Any

from samerun.checks.resume.kills import Kill
from samerun.checks.resume.lineage import Joint, Lineage, locate
from samerun.checks.resume.outputs import units
from samerun.checks.resume.report import ATOMIC, IGNORED, Trial, crashed_restart
from samerun.checks.resume.request import AFTER_SAVE, DURING_SAVE, SIGTERM
from samerun.checks.resume.saves import Save, find_saves
from samerun.checks.resume.straight import Straight
from samerun.compare.traces import straight as comparing
from samerun.compare.traces import timeline, walk
from samerun.compare.traces.inventory import Inventory
from samerun.compare.traces.runs import EXACT_TOLERANCE, Runs
from samerun.compare.traces.trace import Trace, read_trace
from samerun.core import words
from samerun.core.errors import SamerunError
from samerun.core.report import Finding, blocked
from samerun.formats import open_checkpoint
from samerun.launch.job import Job, JobError
from samerun.probe.folder import listing
from samerun.probe.plan import PARKED, SIGNALLED, Plan

_BACKGROUND_QUIET_SECONDS = 0.5
_REPEAT = "Find the line with `samerun repeat`, or seed the global generators with --deterministic."


@dataclass
class Series:
    """Kills in a row. Each restart is held against the process before it."""

    straight: Straight
    name: str
    kills: list[Kill]
    _noise: dict[str, Any] = field(default_factory=dict)
    _torn: bool = False

    def run(self) -> list[Trial]:
        straight, kill = self.straight, self.kills[0]
        title = f"the run to be killed at step {straight.step(kill.update)}"
        with straight.space.start(f"{self.name}-killed", title, straight.request.command, kill.plan) as job:
            self._stop(job, kill)
        try:
            return self._restarts(job)
        finally:
            straight.space.discard(job.out)

    def _restarts(self, killed: Job) -> list[Trial]:
        trace, trials = read_trace(killed.trace), []
        saves = find_saves(trace, killed.out, self.straight.layout)
        lineage = Lineage(trace.ranks, trace.fetches, saves, trace.background)
        if findings := self._measure_noise(trace, lineage):
            return [Trial("the job does not repeat, so its restart cannot be judged", findings)]
        for place, kill in enumerate(self.kills):
            following = self.kills[place + 1] if place + 1 < len(self.kills) else None
            trials.append(self._restart(f"{self.name}-restart-{place + 1}", killed.out, lineage, kill, following))
            trials[-1].findings += comparing.probe_failures(trace)
            if trials[-1].verdict != "pass":
                break
        return trials

    def _stop(self, job: Job, kill: Kill) -> None:
        """Return when the job is at the place where it is to be killed."""
        ranks = len(self.straight.trace.ranks)
        if kill.mode == SIGTERM:
            job.wait(lambda: len(job.marked(SIGNALLED)) >= ranks)
            deadline = time.monotonic() + self.straight.request.grace
            self._torn = job.wait(lambda: job.all_parked(ranks) or time.monotonic() > deadline)
            reached = bool(job.marked(SIGNALLED))
        else:
            self._torn = kill.mode == DURING_SAVE
            reached = job.wait(lambda: bool(job.marked(PARKED)) if self._torn else job.all_parked(ranks))
            job.settle(quiet=_BACKGROUND_QUIET_SECONDS if self.straight.trace.background else 0)
        if not reached:
            raise JobError(f"{job.title} {job.ending()} before it got there, unlike the straight run", job.tail())

    def _measure_noise(self, killed: Trace, lineage: Lineage) -> list[Finding]:
        """Up to the kill, this is a second straight run. Findings say that the job does not repeat."""
        straight = self.straight
        if killed.ranks.keys() != straight.trace.ranks.keys():
            return [blocked("The run to be killed made no step on some of the straight run's ranks.")]
        names = ("the straight run", "a second run")
        runs, outcome = comparing.compare_straight(straight.trace, killed, names, straight.request.ignored)
        if outcome.errors:
            message = f"Two runs part at step {outcome.errors[0].step}, before any kill, so resuming is not to blame."
            warnings = [
                Finding(cause=f.cause, severity="warning", message=f.message, step=f.step) for f in outcome.errors
            ]
            return [blocked(message, fix=_REPEAT), *warnings]
        floor = comparing.noise_floor(straight.trace)
        self._noise = {"wild": comparing.wild_streams(runs, outcome), "repeats": True, "tolerance": EXACT_TOLERANCE}
        if first := outcome.rounding:
            measured = 10 * max(first.forward_distance, first.gradient_distance)
            self._noise |= {"repeats": False, "tolerance": min(max(floor, measured), 30 * floor)}
            lineage.drift = outcome.drift
        return []

    def _restart(self, name: str, out: str, lineage: Lineage, kill: Kill, following: Kill | None) -> Trial:
        straight, request = self.straight, self.straight.request
        whole = lineage.saves[: -1 if kill.mode == DURING_SAVE and self._is_of(lineage.saves, kill) else None]
        newest = lineage.saves[-1] if lineage.saves else None
        path = straight.layout.path(newest) if newest else None
        trial = Trial(self._title(kill, newest), [], self._fields(kill, lineage, newest, path))
        inventory, before, torn = _inventory(out, newest), listing(out), self._torn
        plan = following.after_restart(newest.update if newest else 0) if following else Plan(park=self._limit(newest))
        # Whoever restarts a job by hand names a checkpoint that was finished.
        named = straight.layout.path(whole[-1]) if whole else None
        with straight.space.start(name, "the restart", request.restart_command(out, named), plan, out=out) as job:
            try:
                self._stop(job, following) if following else job.wait(lambda: job.all_parked(len(lineage.ranks)))
            except JobError:
                if job.status is None:
                    raise
        restart = read_trace(job.trace)
        crashed = bool(job.status) and not job.marked(SIGNALLED)
        if restart.ranks.keys() != lineage.ranks.keys() or restart.shared_ranks:
            trial.findings = [crashed_restart(job, restart, request, ATOMIC if torn else None)]
            return trial
        reference = lineage.reference(straight.trace)
        ended = job.status == 0 and not following and straight.whole
        joint = locate(lineage, reference[min(reference)], restart, straight.layout, ended=ended, torn=torn)
        trial.fields |= {"resumed_step": straight.step(joint.offset), "evidence": joint.evidence}
        trial.findings = self._wrong_place(
            joint, whole if kill.mode == DURING_SAVE else lineage.saves, restart, kill, torn
        )
        if joint.scratch and trial.findings:
            return trial

        runs = Runs(
            a=reference,
            b=restart.ranks,
            fetches=(lineage.fetches + straight.trace.fetches, restart.fetches),
            names=("the uninterrupted run", "the restart"),
            ignored=request.ignored,
            restart=True,
            offset=joint.offset,
            handover=None if lineage.drift is None else (len(lineage), lineage.drift),
            pending=next((s.pending for s in lineage.saves if s.update == joint.offset and not lineage.background), 0),
            inventory=inventory if newest and (newest.update == joint.offset or lineage.background) else Inventory(),
            **self._noise,
        )
        outcome = walk.compare(runs)
        trial.fields |= timeline.summarise(runs, outcome)
        if outcome.compared:
            trial.covered = f"steps {trial.fields['first_step']} to {trial.fields['last_step']}"
        if kill.mode == DURING_SAVE and outcome.errors and _touches(restart, joint, lineage.saves[len(whole) :]):
            message = "The restart loads a part of the checkpoint that was being written."
            trial.findings.append(Finding(cause="checkpoint", message=message, step=outcome.errors[0].step, fix=ATOMIC))
        trial.findings += outcome.errors + comparing.probe_failures(restart)
        if crashed:
            trial.findings.append(crashed_restart(job, restart, request, ATOMIC if torn else None))
        elif not trial.errors and not following:
            trial.findings += self._wrong_length(joint, restart, ended=job.status == 0)
        if not outcome.errors:
            trial.findings += comparing.rounding(outcome, exact=request.exact) or self._earlier_rounding(lineage)
        if not self._noise["repeats"] and joint.offset >= len(lineage):
            trial.unseen.append("the first loss after the restart, to rounding: the killed process never computed it")
        if outcome.rounding or lineage.drift is not None:
            lineage.drift = max(outcome.drift, lineage.drift or 0)
        saves = find_saves(restart, out, straight.layout, before=before.items())
        if following and trial.verdict == "pass":
            lineage.join(restart, joint.offset, saves)
        elif ended:
            last = saves[-1].update + joint.offset if saves else joint.offset
            straight.judge_last_checkpoint(trial, out, last, drifted=lineage.drift is not None)
        return trial

    def _limit(self, newest: Save | None) -> int:
        """A restart that would never end is stopped one update after the straight run's length."""
        straight, start = self.straight, newest.update if newest else 0
        if straight.request.steps is None:
            return len(straight.trace.updates) + 1
        return max(straight.last_update_of(straight.step(start) + straight.request.steps) - start, 1)

    @staticmethod
    def _is_of(saves: list[Save], kill: Kill) -> bool:
        return bool(saves) and saves[-1].update >= kill.update

    def _title(self, kill: Kill, newest: Save | None) -> str:
        step, place = self.straight.step(kill.update), f" ({kill.place})" if kill.place else ""
        if kill.mode == DURING_SAVE:
            return f"killed during the save of step {step}{place}"
        return f"{'killed after the checkpoint of' if kill.mode == AFTER_SAVE else 'sent SIGTERM after'} step {step}{place}"

    def _fields(self, kill: Kill, lineage: Lineage, newest: Save | None, path: str | None) -> dict[str, Any]:
        saved = self.straight.step(newest.update) if newest else None
        return {
            "kill": kill.mode,
            "checkpoint": path,
            "checkpoint_step": saved,
            "killed_step": self.straight.step(len(lineage)),
        }

    def _wrong_place(self, joint: Joint, saves: list[Save], restart: Trace, kill: Kill, torn: bool) -> list[Finding]:
        """`saves` are those that had been finished, but after a grace period that ran out the last may not be."""
        step, layout = self.straight.step, self.straight.layout
        due = saves[:-1] if torn and kill.mode == SIGTERM and self._is_of(saves, kill) else saves
        if not due or not due[-1].update:
            if torn or joint.offset or (due and restart.reads):
                return []
            message = "The job saves nothing" if not due else "The restart does not read the checkpoint"
            fix = "Save when SIGTERM comes, at the end of the step." if kill.mode == SIGTERM else IGNORED
            joint.scratch = True
            return [
                Finding(cause="checkpoint", message=f"{message}, so the restart begins from scratch.", step=1, fix=fix)
            ]
        newest, path = due[-1], layout.path(due[-1])
        read = [name for name in restart.reads if any(name in save.files for save in saves)]
        if joint.scratch:
            how = f"reads {read[0]}, but" if read else f"ignores {path}, and"
            message = (
                f"The restart {how} trains from scratch: {words.count(step(newest.update), 'step')} of work are lost."
            )
            return [Finding(cause="checkpoint", message=message, step=1, file=path, fix=ATOMIC if torn else IGNORED)]
        by_name = any(layout.path(save) != path and save.main in read for save in saves) and newest.main not in read
        if joint.offset < newest.update and (by_name or not self.straight.trace.background):
            message = f"The restart goes on from step {step(joint.offset)}, but {path} was saved after step {step(newest.update)}."
            fix = "Pick the newest checkpoint by its number, not by its name's order, and save the live state."
            return [Finding(cause="checkpoint", message=message, step=step(joint.offset) + 1, file=path, fix=fix)]
        return []

    def _wrong_length(self, joint: Joint, restart: Trace, *, ended: bool) -> list[Finding]:
        straight = self.straight
        due, made = len(straight.trace.updates) - joint.offset, len(restart.updates)
        if made == due or (made > due and not straight.whole) or (made < due and not ended):
            return []
        last = straight.step(len(straight.trace.updates))
        how = f"ends after step {straight.step(joint.offset + made)}" if made < due else "goes on beyond it"
        message = (
            f"The straight run {'ends after' if straight.whole else 'reaches'} step {last}, but the restart {how}."
        )
        step = min(last, straight.step(joint.offset + made)) + 1
        fix = "Save the count of finished steps, and whatever else decides when to stop, and load it."
        return [Finding(cause="checkpoint", message=message, step=step, fix=fix)]

    def _earlier_rounding(self, lineage: Lineage) -> list[Finding]:
        if lineage.drift is None:
            return []
        severity: Any = "error" if self.straight.request.exact else "warning"
        return [Finding(cause="rounding", severity=severity, message="Two runs differ by rounding before the kill.")]


def _touches(restart: Trace, joint: Joint, torn: list[Save]) -> bool:
    return not torn or any(joint.offset == save.update or save.files.keys() & restart.reads for save in torn)


def _inventory(out: str, save: Save | None) -> Inventory:
    """Taken before the restart, which may overwrite the files."""
    inventory = Inventory(complete=save is not None)
    for name in units(save.files if save else ()):
        try:
            inventory.add(open_checkpoint(os.path.join(out, name)))
        except (SamerunError, OSError):
            # A small file of no known format is a pointer or a marker.
            inventory.complete &= save is not None and save.files.get(name, 1 << 10) < 1 << 8
    return inventory
