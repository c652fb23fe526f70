"""All the kills of one check, and the report on them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from samerun.core.errors import UsageError
from samerun.core.report import Finding, Report, blocked
from samerun.launch.job import JobError
from samerun.resume.killing import MissedError
from samerun.resume.kills import Kill, chooser
from samerun.resume.report import Trial, build, job_finding
from samerun.resume.request import DURING_SAVE
from samerun.resume.series import KillSeries
from samerun.resume.straight import Straight
from samerun.runs.straight import probe_failures, unseen


def judge_job(straight: Straight) -> Report:
    """Kill and restart the job at each place, and hold the restarts against its straight run."""
    trace = straight.trace
    if trace.shared_ranks:
        fix = "Check one training process, or one distributed job, at a time."
        raise UsageError(f"several processes train as rank {min(trace.shared_ranks)}", fix=fix)
    places = chooser(straight)
    trials, made = _run_all(straight, places.series())
    trials = trials or [_nothing_to_kill_after(straight)]
    trials[0].findings += probe_failures(trace)
    not_covered = unseen(trace) if trace.stood_down or any(trial.covered for trial in trials) else []
    if any(trial.covered for trial in trials):
        rest = places.left_out(made)
        not_covered.append(f"kills at other places{rest and ', as at '}{rest}")
    if not straight.whole:
        not_covered.append("later steps and the last checkpoints, because of --steps")
    elif all(trial.verdict == "pass" and not trial.fields.get("last_checkpoint") for trial in trials):
        not_covered.append("state that is saved but that no step uses: no later checkpoint was compared")
    details = {"steps": straight.steps[-1], "ranks": len(trace.ranks)} if trace.ranks else {}
    return build(trials, not_covered, details)


def _run_all(straight: Straight, every: list[list[Kill]]) -> tuple[list[Trial], list[Kill]]:
    """The trials in order, however many run at once, and the kills that were made."""
    trials: list[Trial] = []
    made: list[Kill] = []
    missed = None

    def run(number: int) -> list[Trial] | MissedError:
        try:
            found = KillSeries(straight, f"kill-{number + 1}", every[number]).run()
        except MissedError as error:
            return error
        except JobError as error:
            return [_failed(error)]
        for trial in found:
            trial.findings = [_marked(finding, straight) for finding in trial.findings]
            straight.proved |= {error.cause for error in trial.errors if error.details["confirmed"]}
        return found

    with ThreadPoolExecutor(straight.request.jobs) as pool:
        each = pool.map if straight.request.jobs > 1 else map
        try:
            for kills, found in zip(every, each(run, range(len(every))), strict=True):
                if isinstance(found, MissedError):
                    missed = found
                    continue
                trials += found
                made += kills[: len(found)]
                if _is_last_needed(straight, found[-1]):
                    break
        finally:
            straight.space.abandoned.set()
            pool.shutdown(cancel_futures=True)
    return [_failed(missed)] if missed and not trials else trials, made


def _is_last_needed(straight: Straight, trial: Trial) -> bool:
    """True if no further kill could show another cause: a torn save has one, and so has a job without steps."""
    has_one_cause = straight.request.kill == DURING_SAVE or straight.stepless is not None
    return trial.verdict == "inconclusive" or (trial.verdict == "fail" and has_one_cause)


def _marked(finding: Finding, straight: Straight) -> Finding:
    """Each error says whether it is proved. A restart that crashes or starts at the wrong place is its own proof."""
    if finding.severity != "error" or "confirmed" in finding.details:
        return finding
    confirmed = straight.request.confirm and finding.cause == "checkpoint"
    return replace(finding, details={**finding.details, "confirmed": confirmed})


def _failed(error: JobError) -> Trial:
    return Trial(str(error), [job_finding(error)])


def _nothing_to_kill_after(straight: Straight) -> Trial:
    if straight.stepless:
        message = "No optimizer step was seen, and the job does not save checkpoints to be killed between."
        fix = "Let it save at least twice into {out}, which is also in $SAMERUN_OUT."
        return Trial("there is nothing to compare", [blocked(message, fix=fix)])
    where = f"matching {straight.request.glob}" if straight.request.glob else "in {out}"
    message = f"the job saves no checkpoint {where} that it could be killed after"
    fix = (
        "Let the job save into {out}, which is also in $SAMERUN_OUT, at least once before its last step. If it "
        "does, name the files with --checkpoint."
    )
    return Trial(message, [blocked(message, fix=fix)])
