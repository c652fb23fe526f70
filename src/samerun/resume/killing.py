"""Bringing a job to the place where it is to be killed."""

import time
from typing import NamedTuple

from samerun.launch.job import Job, JobError
from samerun.probe.folder import listing
from samerun.probe.plan import PARKED, SIGNALLED
from samerun.resume.kills import Kill, chooser
from samerun.resume.request import DURING_SAVE, SIGTERM
from samerun.resume.stepless import Stepless
from samerun.resume.straight import Straight
from samerun.resume.watching import POLL_SECONDS, FolderWatcher

_BACKGROUND_QUIET_SECONDS = 0.5


class Stop(NamedTuple):
    reached: bool
    """False if the job ended before the place."""
    cut_short: bool = False
    """Whether a save may have been under way."""


class Killed(NamedTuple):
    job: Job
    cut_short: bool
    notes: list[str]
    """For a report's `not_covered`."""


class MissedError(JobError):
    """A job that is watched from outside was too quick to be killed at its place."""


def run_and_kill(straight: Straight, name: str, kill: Kill) -> Killed:
    """No kill has come yet, so a failure here says nothing about resuming, and gets a second try."""
    title = f"the run to be {kill.title}"
    notes: list[str] = []
    for attempt in (name, f"{name}-again"):
        with straight.space.start(attempt, title, straight.request.command, kill.plan) as job:
            stopped = stop(straight, job, kill)
        if stopped.reached:
            return Killed(job, stopped.cut_short, notes)
        straight.space.discard(job.out)
        if job.status:
            notes.append(f"why a first try of {title} {job.ending()}: {''.join(job.tail()[-1:])}")
    if kill.is_watched and not job.status:
        fix = "A job that the probe cannot stop must take longer between its checkpoints."
        raise MissedError(f"{title} had saved its last checkpoint before it could be killed", job.tail(), fix=fix)
    raise JobError(f"{title} {job.ending()} before it got there, unlike the straight run", job.tail())


def first_save(straight: Straight) -> str:
    """A folder that holds a straight run's first save. This costs a short run if the job has since replaced it."""
    first = next(filter(straight.layout.is_main, straight.files), None)
    if first is None or straight.still_has(first):
        return straight.out
    return straight.once("first", lambda: run_and_kill(straight, "first-save", chooser(straight).first()).job.out)


def stop(straight: Straight, job: Job, kill: Kill) -> Stop:
    """Wait until the job is at its place. Leaving the job's `with` block then kills it."""
    ranks = len(straight.trace.ranks) or 1
    if straight.stepless and kill.is_watched:
        return _stop_from_outside(straight, straight.stepless, job, kill)
    if kill.mode == SIGTERM:
        job.wait(lambda: len(job.marked(SIGNALLED)) >= ranks)
        deadline = time.monotonic() + straight.request.grace
        cut_short = job.wait(lambda: job.all_parked(ranks) or time.monotonic() > deadline)
        return Stop(bool(job.marked(SIGNALLED)), cut_short)
    reached = job.wait(lambda: bool(job.marked(PARKED)) if kill.plan.mid_save else job.all_parked(ranks))
    job.settle(quiet=_BACKGROUND_QUIET_SECONDS if straight.background and straight.trace.ranks else 0)
    return Stop(reached, kill.mode == DURING_SAVE)


def _stop_from_outside(straight: Straight, saves: Stepless, job: Job, kill: Kill) -> Stop:
    watcher = FolderWatcher(job.out)

    def is_due() -> bool:
        if watcher.look() or saves.count(watcher.versions) < kill.update or not saves.ends_a_save(watcher.versions):
            return False
        # Held still, the job cannot begin another save between our look and the kill.
        busy = any(map(straight.layout.admits, job.writing(job.tree.freeze())))
        busy = busy or watcher.look(now=True) or any(map(straight.layout.is_temporary, listing(job.out)))
        if busy or kill.mode == SIGTERM:
            job.tree.thaw()
        return not busy

    reached = job.wait(is_due, poll=POLL_SECONDS) and saves.count(watcher.versions) < saves.total
    if reached and kill.mode == SIGTERM:
        job.terminate(straight.request.grace)
    return Stop(reached)
