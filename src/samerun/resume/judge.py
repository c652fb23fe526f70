"""Judging one restart: where it went on from, what it lost, and how it ended."""

from dataclasses import dataclass

from samerun.core import words
from samerun.core.report import Finding
from samerun.launch.job import Job
from samerun.resume.kills import Kill
from samerun.resume.lineage import Lineage, ResumePoint, find_resume_point
from samerun.resume.report import ATOMIC, IGNORED, Trial, crashed_restart
from samerun.resume.request import AFTER_SAVE, DURING_SAVE, SIGTERM
from samerun.resume.resized import compare_resized
from samerun.resume.restart import Reruns, Restart
from samerun.resume.saves import Save
from samerun.resume.steps import Repeatability, compare_steps
from samerun.resume.straight import Straight
from samerun.runs.inventory import Inventory
from samerun.traces.reader import Trace


@dataclass
class RestartJudge:
    straight: Straight
    lineage: Lineage
    repeatability: Repeatability
    kill: Kill
    cut_short: bool
    inventory: Inventory
    compared: Restart | None = None
    """Set once the steps have been compared."""

    @property
    def finished(self) -> list[Save]:
        """The saves that were complete before the kill."""
        saves = self.lineage.saves
        return saves[:-1] if self.cut_short and saves and saves[-1].update >= self.kill.update else saves

    def verdict(self, job: Job, restart: Trace, reruns: Reruns, *, stopped: bool) -> tuple[Trial, int | None]:
        """The trial, and the update that the restart went on after. That is None if no steps were compared."""
        straight, lineage, trial = self.straight, self.lineage, self._trial()
        fix = ATOMIC if self.cut_short else None
        if not self._trains_as_asked(job, restart):
            trial.findings = [crashed_restart(job, restart, straight.request, fix)]
            return trial, None
        reference = lineage.reference(straight.trace)
        ended = job.status == 0 and not stopped
        is_countable = ended and straight.whole
        point = find_resume_point(
            lineage, reference[min(reference)], restart, straight.layout, ended=is_countable, torn=self.cut_short
        )
        trial.fields |= {"resumed_step": straight.step(point.offset), "evidence": point.evidence}
        trial.findings = self._wrong_place(point, restart)
        is_late = lineage.background or (point.offset < self.kill.update and not trial.findings)
        if is_late and self.kill.mode == AFTER_SAVE and point.offset:  # the save landed some steps after its own
            trial.title = f"killed after the checkpoint of step {straight.step(point.offset)}"
            trial.fields["checkpoint_step"] = straight.step(point.offset)
        if trial.findings and not point.offset:
            return trial, None
        self._compare(trial, job, restart, point, reruns)
        if job.status and not stopped:
            trained = point.offset + len(restart.updates) == len(straight.trace.updates)
            trial.findings.append(crashed_restart(job, restart, straight.request, fix, trained=trained))
        elif all(error.cause == "rounding" for error in trial.errors):
            trial.findings += self._wrong_length(point, restart, ended=ended)
        return trial, point.offset

    def _trains_as_asked(self, job: Job, restart: Trace) -> bool:
        """Only another command may train on another number of ranks, and then on all of its own."""
        if restart.shared_ranks or not restart.ranks:
            return False
        request = self.straight.request
        is_resized = request.restart != request.command and not job.status and max(restart.ranks) < len(restart.ranks)
        return is_resized or restart.ranks.keys() == self.lineage.ranks.keys()

    def _trial(self) -> Trial:
        straight, kill, saves = self.straight, self.kill, self.lineage.saves
        fields = {
            "kill": kill.mode,
            "checkpoint": straight.layout.path(saves[-1]) if saves else None,
            "checkpoint_step": straight.step(saves[-1].update) if saves else None,
            "killed_step": straight.step(len(self.lineage)),
        }
        return Trial(kill.title, [], fields)

    def _compare(self, trial: Trial, job: Job, restart: Trace, point: ResumePoint, reruns: Reruns) -> None:
        lineage = self.lineage
        save = next((save for save in lineage.saves if save.update == point.offset), None)
        newest = lineage.saves and (save is lineage.saves[-1] or not save or lineage.background)
        self.compared = given = Restart(
            request=self.straight.request,
            straight=self.straight.trace,
            lineage=lineage,
            trace=restart,
            offset=point.offset,
            pending=save.pending if save and not lineage.background else 0,
            inventory=self.inventory if newest else Inventory(),
            reruns=reruns,
            proved=frozenset(self.straight.proved),
            folder=job.trace,
        )
        known = len(trial.findings)
        if restart.ranks.keys() == lineage.ranks.keys():
            compare_steps(given, self.repeatability, trial)
        else:
            compare_resized(given, trial)
        errors = [error for error in trial.errors[known:] if error.cause != "rounding"]
        if self.cut_short and errors and self._loads_a_part(restart, point):
            message = "The restart loads a part of the checkpoint that was being written."
            details = {"confirmed": any(error.details.get("confirmed") for error in errors)}
            torn = Finding(cause="checkpoint", message=message, step=errors[0].step, fix=ATOMIC, details=details)
            trial.findings.insert(known, torn)

    def _loads_a_part(self, restart: Trace, point: ResumePoint) -> bool:
        if self.kill.mode == SIGTERM and len(self.finished) == len(self.lineage.saves):
            return False
        return point.offset >= self.kill.update or not self.lineage.written_since(self.kill.update).isdisjoint(
            restart.reads
        )

    def _wrong_place(self, point: ResumePoint, restart: Trace) -> list[Finding]:
        step, layout, saves = self.straight.step, self.straight.layout, self.finished
        read = [name for name in restart.reads if any(name in save.files for save in saves)]
        if not saves or not saves[-1].update:
            if point.offset or read or self.kill.mode == DURING_SAVE:
                return []
            what = "The restart does not read the checkpoint, and" if saves else "Nothing is saved, so the restart"
            fix = IGNORED if saves else "Save when SIGTERM comes, at the end of the step, within the grace period."
            return [Finding(cause="checkpoint", message=f"{what} trains from scratch.", step=1, fix=fix)]
        newest, path = saves[-1], layout.path(saves[-1])
        if not point.offset:
            how = f"reads {read[0]}, but" if read else f"does not use {path}, and"
            message = f"The restart {how} trains from scratch: {words.count(step(newest.update), 'step')} lost."
            fix = ATOMIC if self.cut_short else IGNORED
            return [Finding(cause="checkpoint", message=message, step=1, file=path, fix=fix)]
        by_name = newest.main not in read and any(save.main in read for save in saves)
        # A save may be written some steps after its own, and the job's real checkpoint may not be our guess.
        read_older = any(save.update == point.offset and save.main in read for save in saves)
        other_file = (point.read or newest.main in read) and not read_older
        if point.offset >= newest.update or ((self.lineage.background or other_file) and not by_name):
            return []
        message = f"The restart goes on from step {step(point.offset)}, but {path} is from step {step(newest.update)}."
        fix = "Pick the newest checkpoint by its number, not by the order of names, and save the live state."
        return [Finding(cause="checkpoint", message=message, step=step(point.offset) + 1, file=path, fix=fix)]

    def _wrong_length(self, point: ResumePoint, restart: Trace, *, ended: bool) -> list[Finding]:
        straight = self.straight
        due, made = len(straight.trace.updates) - point.offset, len(restart.updates)
        if made == due or (made > due and not straight.whole) or (made < due and not ended):
            return []
        last, reached = straight.steps[-1], straight.step(point.offset + made)
        how = f"ends after step {reached}" if made < due else "goes on beyond it"
        message = (
            f"The straight run {'ends after' if straight.whole else 'reaches'} step {last}, but the restart {how}."
        )
        fix = "Save the count of finished steps, and whatever else decides when to stop, and load it."
        return [Finding(cause="checkpoint", message=message, step=reached + 1, fix=fix)]
