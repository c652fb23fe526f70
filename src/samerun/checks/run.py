"""`run`: become the user's command, in deterministic mode."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from samerun.core.errors import UsageError
from samerun.launch.job import environment
from samerun.launch.workspace import Command, arguments, require_fresh
from samerun.probe.determinism import conflicts
from samerun.probe.plan import Plan


def run(
    command: Command,
    *,
    warn: Callable[[str], None],
    seed: int = 0,
    deterministic: bool = True,
    record: str | None = None,
    warn_only: bool = False,
    fill_memory: bool = True,
) -> NoReturn:
    """This process is replaced, so signals, the terminal and the exit status are the command's own."""
    split = arguments(command)
    trace = None if record is None else require_fresh(record, "--record")
    env = environment(Plan(trace, seed=seed if deterministic else None, warn_only=warn_only, fill_memory=fill_memory))
    for conflict in conflicts(os.environ) if deterministic else ():
        warn(conflict)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(split[0], split, env)
    except OSError as error:
        raise UsageError(f"cannot be started: {error.strerror}", file=split[0]) from None
