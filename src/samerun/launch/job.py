"""One run of the user's command under the probe: its folders, its log, and waiting for it."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from subprocess import DEVNULL, STDOUT
from threading import Event
from typing import Self

import psutil

from samerun.core.errors import SamerunError, UsageError
from samerun.core.version import VERSION
from samerun.launch.tree import Tree
from samerun.probe import determinism
from samerun.probe.folder import listing
from samerun.probe.plan import MANIFEST, PARKED, TRACE_VERSION, Plan
from samerun.storage.atomic import write_atomically

STALL_SECONDS = 600
"""Without a time-out, a job hangs if it neither steps, prints nor writes for this long."""
_STRAGGLER_SECONDS = 60
_POLL_SECONDS = 0.01
_LOG_LINES, _LOG_BYTES = 20, 1 << 16
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class JobError(SamerunError):
    """The command failed or hung. `log` is the end of its output."""

    cause = "unchecked"

    def __init__(self, reason: str, log: Sequence[str], *, fix: str | None = None) -> None:
        super().__init__(reason, fix=fix)
        self.log = log


def environment(plan: Plan) -> dict[str, str]:
    """Ours, with what the plan needs. A trace's folder is made ready."""
    env = dict(os.environ)
    if plan.seed is not None:
        try:
            added = determinism.environment(plan.seed, env)
        except ValueError as error:
            raise UsageError(str(error)) from None
        env |= {name: value for name, value in added.items() if name == "PYTHONHASHSEED" or not plan.seeds_only}
    if plan.trace:
        os.makedirs(plan.trace, exist_ok=True)
        manifest = {"format": "samerun-trace", "version": TRACE_VERSION, "samerun": VERSION}
        write_atomically(Path(plan.trace, MANIFEST), json.dumps(manifest).encode())
    return env | plan.environment(env)


class Job:
    """Leaving the `with` block kills all that still runs. `title` names the run in messages.

    Another thread may set `abandoned` to end any wait with a JobError.
    """

    def __init__(
        self, title: str, command: Sequence[str], plan: Plan, log: Path, timeout: float | None, abandoned: Event
    ) -> None:
        assert plan.trace and plan.out
        self.title, self.trace, self.out = title, Path(plan.trace), plan.out
        self.status: int | None = None
        """The exit status, if the command ended by itself."""
        self._log, self._timeout, self._abandoned = log, timeout, abandoned
        env = {"PYTHONUNBUFFERED": "1", **environment(plan), "SAMERUN_OUT": plan.out}
        with log.open("ab") as output:
            try:
                self.tree = Tree(command, env=env, stdin=DEVNULL, stdout=output, stderr=STDOUT)
            except OSError as error:
                raise UsageError(f"cannot be started: {error.strerror}", file=command[0]) from None
        self._started = self._looked = self._stirred = time.monotonic()
        self._signs: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.tree.__exit__(*error)

    def wait(self, until: Callable[[], bool] = bool, *, poll: float = _POLL_SECONDS) -> bool:
        """True once `until` holds; False if the command ends first."""
        while not until():
            if self._abandoned.is_set():
                raise JobError(f"{self.title} is no longer needed", [])
            self.status = self.tree.root.poll()
            if self.status is not None:
                self.settle()  # a child may still be saving
                return False
            if self._timeout and time.monotonic() - self._started > self._timeout:
                raise JobError(f"{self.title} did not end within {self._timeout:g} s", self.tail(), fix=_LONGER)
            if self.silence() > STALL_SECONDS and not self._timeout:
                raise JobError(f"{self.title} gave no sign of life for {STALL_SECONDS} s", self.tail(), fix=_LONGER)
            time.sleep(poll)
        return True

    def silence(self) -> float:
        """Seconds since the job last stepped, printed or wrote."""
        if (now := time.monotonic()) - self._looked > 1:
            signs = listing(str(self.trace)), listing(self.out), self._log.stat().st_size
            if signs != self._signs:
                self._signs, self._stirred = signs, now
            self._looked = now
        return self._looked - self._stirred

    def marked(self, kind: str) -> list[int]:
        """The pids that have left this marker."""
        with os.scandir(self.trace) as entries:
            return [int(e.name[len(kind) :]) for e in entries if e.name.startswith(kind) and e.stat().st_size]

    def all_parked(self, ranks: int | None = None) -> bool:
        """By default each marker says how many ranks there are. One that never gets there is not waited for long."""
        if not (parked := len(self.marked(PARKED))):
            return False
        if ranks is None:
            ranks = max(int(world.read_text() or 1) for world in self.trace.glob(f"{PARKED}*"))
        return parked >= ranks or self.silence() > _STRAGGLER_SECONDS

    def terminate(self, grace: float) -> None:
        """As a scheduler would: SIGTERM to every process, and so long to end."""
        deadline = time.monotonic() + grace
        for process in self.tree.processes():
            with contextlib.suppress(psutil.Error):
                process.terminate()
        while self.tree.processes() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def settle(self, *, quiet: float = 0.0, most: float = 3.0) -> None:
        """Wait until the folder has been still for `quiet` seconds with no process at work, or for `most` anyway."""
        seen, changed, calm = listing(self.out), time.monotonic(), 0
        deadline = changed + (self._timeout or STALL_SECONDS)
        while (members := self.tree.processes()) and (now := time.monotonic()) < min(changed + most, deadline):
            if (current := listing(self.out)) != seen:
                seen, changed, calm = current, now, 0
            calm = 0 if _any_busy(members) else calm + 1
            if calm >= 2 and now - changed >= quiet:
                return
            time.sleep(_POLL_SECONDS)

    def writing(self, processes: Iterable[psutil.Process]) -> list[str]:
        """The output folder's files that these hold open to write."""
        names = []
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                opened = [file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"]
                names += [os.path.relpath(path, self.out) for path in opened if path.startswith(self.out + os.sep)]
        return names

    def ending(self) -> str:
        status = self.status or 0
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def require_success(self) -> None:
        if self.status:
            raise JobError(f"{self.title} {self.ending()}", self.tail())

    def tail(self) -> list[str]:
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - _LOG_BYTES, 0))
            lines = [line[:300] for line in log.read().decode(errors="replace").splitlines() if line.strip()]
        # torchrun ends with a long summary of its own, which would push out the rank's error.
        summary = [i for i, line in enumerate(lines) if "torch/distributed/elastic/" in line and line[0] in "WE"]
        return (lines[: summary[0]] if summary and summary[0] else lines)[-_LOG_LINES:]


_LONGER = "If it is only slow, give it longer with --timeout."


def _any_busy(processes: list[psutil.Process]) -> bool:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() in _BUSY:
                return True
    return False
