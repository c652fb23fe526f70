"""`locate`: in which module, at which step, do two programs part?"""

import os

from samerun.core.errors import UsageError
from samerun.core.report import Report, check
from samerun.launch.job import JobError
from samerun.launch.workspace import Command, workspace
from samerun.locate.commands import command_line, watch
from samerun.locate.comparison import PairModel, bytes_in, compare
from samerun.locate.recordings import budget_in_bytes, open_recording, open_stored, steps_held, steps_wanted
from samerun.probe.plan import DISK_BUDGET_GB, ModulePlan
from samerun.resume.report import failed_job

Program = Command | os.PathLike[str]


@check
def locate(
    a: Program,
    b: Program,
    *,
    steps: int | None = None,
    at: int | None = None,
    exact: bool = False,
    seed: int = 0,
    disk_budget: float = DISK_BUDGET_GB,
    timeout: float | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Report:
    """Run two programs, feed each module of B the values that A had, and report every place where they part.

    Each is a command. One may be a folder from `samerun run --record DIR --modules` instead.
    `samerun locate --help` describes the options.
    """
    if _is_folder(a) and _is_folder(b):
        raise UsageError("both sides are recordings, and one must run to be fed the other's values")
    is_swapped = _is_folder(b)
    first, second = (b, a) if is_swapped else (a, b)
    stored = open_stored(os.fspath(first)) if _is_folder(first) else None  # type: ignore[arg-type]
    wanted = steps_held(stored, steps, at) if stored else steps_wanted(steps, at)
    budget = budget_in_bytes(disk_budget)
    command = command_line(_command(second))
    with workspace(keep, timeout, seed) as space:

        def follow(name: str, plan: ModulePlan, pair: PairModel) -> str:
            title = "A" if is_swapped else "B"
            if plan.noise:
                title += ", with noise to measure its rounding,"
            return watch(space, name, title, command, plan, exact=exact, pair=pair)

        try:
            if stored is None:
                plan = ModulePlan("", wanted[0], wanted[-1], budget)
                reference = open_recording(watch(space, "a", "A", command_line(_command(first)), plan, exact=exact))
                budget -= bytes_in(reference.folder)
            else:
                reference = stored
            report = compare(reference, follow, space.root, wanted, budget=budget, exact=exact, is_swapped=is_swapped)
        except JobError as error:
            report = failed_job("locate", error)
        if space.kept:
            report.details["folder"] = str(space.root)
        return report


def _is_folder(program: Program) -> bool:
    return isinstance(program, str | os.PathLike) and os.path.isdir(program)


def _command(program: Program) -> Command:
    return [program] if isinstance(program, os.PathLike) else program
