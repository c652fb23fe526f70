"""`run`: become the user's command, in deterministic mode."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from samerun.core.errors import UsageError
from samerun.launch.job import environment
from samerun.launch.workspace import Command, arguments, require_fresh
from samerun.probe.determinism import conflicts
from samerun.probe.plan import DISK_BUDGET_GB, ModulePlan, Plan


def run(
    command: Command,
    *,
    warn: Callable[[str], None],
    seed: int = 0,
    deterministic: bool = True,
    record: str | None = None,
    warn_only: bool = False,
    fill_memory: bool = True,
    modules: bool = False,
    steps: int | None = None,
    at: int | None = None,
    disk_budget: float = DISK_BUDGET_GB,
) -> NoReturn:
    """This process is replaced, so signals, the terminal and the exit status are the command's own."""
    split = arguments(command)
    trace = None if record is None else require_fresh(record, "--record")
    plan = Plan(trace, seed=seed if deterministic else None, warn_only=warn_only, fill_memory=fill_memory)
    if modules:
        plan = plan._replace(modules=_module_plan(trace, steps, at, disk_budget))
    elif steps is not None or at is not None:
        raise UsageError("--steps and --at say which steps --modules records, so they need it")
    env = environment(plan)
    for conflict in conflicts(os.environ) if deterministic else ():
        warn(conflict)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(split[0], split, env)
    except OSError as error:
        raise UsageError(f"cannot be started: {error.strerror}", file=split[0]) from None


def _module_plan(trace: str | None, steps: int | None, at: int | None, disk_budget: float) -> ModulePlan:
    from samerun.locate.recordings import budget_in_bytes, prepare, steps_wanted

    if trace is None:
        raise UsageError("--modules needs a folder to record into", fix="Add --record DIR.")
    wanted = steps_wanted(steps, at)
    budget = budget_in_bytes(disk_budget)
    return ModulePlan(prepare(trace), wanted[0], wanted[-1], budget)
