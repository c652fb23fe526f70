"""`resume`: does this job lose anything when it is killed and restarted?"""

import os
from collections.abc import Iterable

from samerun.core.errors import UsageError
from samerun.core.globs import Patterns, matcher
from samerun.core.report import Report, blocked, check
from samerun.launch.job import JobError
from samerun.launch.workspace import Command, arguments, workspace
from samerun.resume import report as reporting
from samerun.resume.checkpoint_only import CheckpointOnly
from samerun.resume.kills import Chooser
from samerun.resume.report import Trial
from samerun.resume.request import AFTER_SAVE, DURING_SAVE, Request
from samerun.resume.straight import Straight, run_straight
from samerun.resume.trial import Series
from samerun.runs.straight import probe_failures, unseen


@check
def resume(
    command: Command,
    *,
    restart: Command | None = None,
    restart_args: Command | None = None,
    checkpoint: str | None = None,
    after: int | Iterable[int] = (),
    kill: str = AFTER_SAVE,
    kills: int = 1,
    grace: float = 30.0,
    steps: int | None = None,
    exact: bool = False,
    confirm: bool = True,
    ignore: Patterns = (),
    deterministic: bool = False,
    seed: int = 0,
    timeout: float | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Report:
    """Run a training command straight through; then kill and restart it, and name whatever the restart loses.

    `{out}` in a command is a fresh folder, where the job must save. `{checkpoint}` in `restart` or `restart_args` is
    the newest checkpoint in it. `samerun resume --help` describes the options.
    """
    split = arguments(command)
    request = Request(
        command=split,
        restart=(arguments(restart) if restart else split) + (arguments(restart_args) if restart_args else []),
        glob=checkpoint,
        after=(after,) if isinstance(after, int) else tuple(after),
        kill=kill,
        kills=kills,
        grace=grace,
        steps=steps,
        exact=exact,
        confirm=confirm,
        ignored=matcher(ignore),
    )
    with workspace(keep, timeout, seed if deterministic else None) as space:
        try:
            straight = run_straight(request, space)
            report = (
                _judge(straight) if straight.trace.ranks else reporting.build(CheckpointOnly(straight).run(), [], {})
            )
        except JobError as error:
            report = reporting.failed_job("resume", error)
        if space.kept:
            report.details["folder"] = str(space.root)
        return report


def _judge(straight: Straight) -> Report:
    request, trace = straight.request, straight.trace
    if trace.shared_ranks:
        fix = "Check one training process, or one distributed job, at a time."
        raise UsageError(f"several processes train as rank {min(trace.shared_ranks)}", fix=fix)
    trials: list[Trial] = []
    for place, kills in enumerate(Chooser(request, trace, straight.saves, straight.horizon()).series(), 1):
        try:
            trials += Series(straight, f"kill-{place}", kills).run()
        except JobError as error:
            trials.append(Trial(str(error), [reporting.job_finding(error)]))
        straight.proved |= {error.cause for error in trials[-1].errors if error.details.get("confirmed")}
        # Another place can show other causes; but a torn save has only one, and a job that cannot be judged stays so.
        if trials[-1].verdict == "inconclusive" or (trials[-1].verdict == "fail" and request.kill == DURING_SAVE):
            break
    if not trials:
        where = f"matching {request.glob}" if request.glob else "in {out}"
        fix = (
            "Let the job save into {out}, which is also in $SAMERUN_OUT, at least once before its last step. If it "
            "does, name the files with --checkpoint."
        )
        message = f"the job saves no checkpoint {where} that it could be killed after"
        trials.append(Trial(message, [blocked(message, fix=fix)]))
    trials[0].findings += probe_failures(trace)
    not_covered = [*unseen(trace), "kills at other places"] if any(trial.covered for trial in trials) else []
    if not straight.whole:
        not_covered.append("later steps and the last checkpoints, because of --steps")
    elif all(trial.verdict == "pass" and not trial.fields.get("last_checkpoint") for trial in trials):
        not_covered.append("state that is saved but that no step uses: no later checkpoint was compared")
    return reporting.build(trials, not_covered, {"steps": straight.steps[-1], "ranks": len(trace.ranks)})
