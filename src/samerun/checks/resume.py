"""`resume`: does this job lose anything when it is killed and restarted?"""

import os
from collections.abc import Iterable

from samerun.core.globs import Patterns, matcher
from samerun.core.report import Report, check
from samerun.launch.job import JobError
from samerun.launch.workspace import Command, arguments, workspace
from samerun.resume.report import failed_job
from samerun.resume.request import AFTER_SAVE, Request
from samerun.resume.straight import run_straight
from samerun.resume.trials import judge_job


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
    jobs: int = 1,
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
        jobs=jobs,
        ignored=matcher(ignore),
    )
    with workspace(keep, timeout, seed if deterministic else None) as space:
        try:
            report = judge_job(run_straight(request, space))
        except JobError as error:
            report = failed_job("resume", error)
        if space.kept:
            report.details["folder"] = str(space.root)
        return report
