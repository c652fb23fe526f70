"""The folders of one check, and starting its runs in them."""

import contextlib
import logging
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from samerun.core.errors import UsageError
from samerun.launch.job import Job
from samerun.probe.plan import Plan

Command = str | Sequence[str | os.PathLike[str]]

_log = logging.getLogger(__name__)


def arguments(command: Command) -> list[str]:
    """A string is split as a shell would, but no shell runs it."""
    try:
        split = shlex.split(command) if isinstance(command, str) else [str(argument) for argument in command]
    except ValueError as error:
        raise UsageError(f"cannot split the command {command!r}: {error}") from None
    if not split:
        raise UsageError("no command was given", fix="Put it after --, as in: -- python train.py --out {out}")
    return split


def require_fresh(folder: str | os.PathLike[str], option: str) -> str:
    if os.path.lexists(folder) and not (os.path.isdir(folder) and not os.listdir(folder)):
        raise UsageError(f"{option} needs a new or empty folder", file=os.fspath(folder))
    return os.path.realpath(folder)


@dataclass
class Workspace:
    root: Path
    kept: bool
    timeout: float | None
    seed: int | None
    abandoned: Event = field(default_factory=Event)
    """Once this is set, the runs that other threads wait for are killed."""

    def start(self, name: str, title: str, command: Sequence[str], plan: Plan, *, out: str | None = None) -> Job:
        """The run's trace, log and output go into the folder `name`, unless `out` is an earlier run's."""
        folder = self.root / name
        out = out or str(folder / "out")
        os.makedirs(out, exist_ok=True)
        _log.info("Starting %s ...", title.rstrip(","))
        plan = plan._replace(trace=str(folder / "trace"), out=out, seed=self.seed)
        filled = [argument.replace("{out}", out) for argument in command]
        folder.mkdir(exist_ok=True)
        return Job(title, filled, plan, folder / "log.txt", self.timeout, self.abandoned)

    def complete(self, name: str, title: str, command: Sequence[str]) -> Job:
        """Run to the end, which must be a success."""
        with self.start(name, title, command, Plan()) as job:
            job.wait()
        job.require_success()
        return job

    def discard(self, out: str) -> None:
        """Checkpoints are large, so a run's go as soon as they have been judged."""
        if not self.kept:
            shutil.rmtree(out, ignore_errors=True)


@contextlib.contextmanager
def workspace(keep: str | os.PathLike[str] | None, timeout: float | None, seed: int | None) -> Iterator[Workspace]:
    if timeout is not None and not timeout > 0:
        raise UsageError(f"--timeout must be more than 0 seconds, not {timeout}")
    if keep is not None:
        yield Workspace(Path(require_fresh(keep, "--keep")), True, timeout, seed)
        return
    with tempfile.TemporaryDirectory(prefix="samerun-", ignore_cleanup_errors=True) as root:
        yield Workspace(Path(root).resolve(), False, timeout, seed)
