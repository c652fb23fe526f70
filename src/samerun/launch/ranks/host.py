"""The host process: imports once, then forks and watches the ranks of each job."""

import contextlib
import gc
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from samerun.launch.ranks.gpus import device_for, forks_lose_cuda
from samerun.launch.ranks.imports import preload
from samerun.launch.ranks.job import Failure, JobOutcome, RankJob
from samerun.launch.ranks.rank import Rank, Stages
from samerun.launch.ranks.stacks import dumped_at, in_collective

_POLL_SECONDS = 0.01
_START_SECONDS = 120
"""Added to the time-out until the work enters its first stage: imports are slow, and are not what is being timed."""
_GRACE_SECONDS = 0.5
"""How long the other ranks get to end or fail after one has failed."""
_DUMP_SECONDS = 10
_MOST_STACKS = 3
_OUTPUT_BYTES = 1 << 16


def main(descriptor: str, folder: str) -> None:
    del sys.argv[1:]  # the user's code may parse them
    connection = Connection(int(descriptor))
    os.set_inheritable(int(descriptor), False)
    # Collections would slow the imports and, in a rank, write to and so copy every page that those filled.
    gc.disable()
    imports = connection.recv()
    preload(imports or ())
    with contextlib.suppress(EOFError):
        while True:
            job = connection.recv()
            preload(job.imports)
            if imports is not None and (threading.active_count() > 1 or forks_lose_cuda()):
                break
            connection.send(True)
            gc.freeze()
            with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as job_folder:
                ranks = _Ranks(job, Path(job_folder))
                connection.send(ranks.run(connection))
                learnt = ranks.ranks[0].read("imports") or ()
            # What one job imported late, the next is likely to import too.
            preload(() if imports is None else learnt)
    os._exit(0)


class _Ranks:
    """The ranks of one job. They wait to be killed: an exit would fail their peers, and hide the first failure."""

    def __init__(self, job: RankJob, folder: Path) -> None:
        self.job = job
        self.stages = Stages(job.world)
        self.device = device_for(job)
        self.ranks = [Rank(number, job, self.device, folder, self.stages) for number in range(job.world)]
        self.pids: list[int] = []
        self.deaths: dict[int, str] = {}

    def run(self, connection: Connection) -> JobOutcome:
        try:
            # The port is ours from before any rank knows it, so two jobs cannot pick the same.
            with socket.create_server(("127.0.0.1", 0)) as server:
                for rank in self.ranks:
                    pid = os.fork()
                    if pid == 0:
                        connection.close()
                        rank.run(server)
                    self.pids.append(pid)
            failure = self._watch()
        finally:
            self._kill()
        results = [] if failure else [rank.file("result").read_bytes() for rank in self.ranks]
        output = [_tail(rank.file("log")) for rank in self.ranks]
        return JobOutcome(results=results, failure=failure, output=output, device=self.device)

    def _watch(self) -> Failure | None:
        reached, deadline = -1, 0.0
        while not self._all_ended():
            if self._failure():
                _wait(self._all_ended, _GRACE_SECONDS)
                break
            slowest = self.stages.slowest()
            if slowest > reached:
                reached, deadline = slowest, time.monotonic() + self._allowed(slowest)
            elif time.monotonic() > deadline:
                return self._hang(self._allowed(slowest))
            time.sleep(_POLL_SECONDS)
        return self._failure()

    def _allowed(self, stage: int) -> float:
        return self.job.timeout + (0 if stage else _START_SECONDS)

    def _all_ended(self) -> bool:
        return all(map(self._ended, self.ranks))

    def _ended(self, rank: Rank) -> bool:
        return rank.file("result").exists() or self._death(rank) is not None

    def _death(self, rank: Rank) -> str | None:
        if rank.number not in self.deaths:
            pid, status = os.waitpid(self.pids[rank.number], os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                reason = f"exit status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
                self.deaths[rank.number] = reason
        return self.deaths.get(rank.number)

    def _failure(self) -> Failure | None:
        """What went wrong first, if anything has."""
        reports = [rank.read("failure") for rank in self.ranks]
        raised: list[tuple[float, Failure]] = [report for report in reports if report]
        for rank in self.ranks:
            death = self._death(rank)
            if death and not rank.file("failure").exists():
                where = dumped_at(_tail(rank.file("stack"))) + _tail(rank.file("log")).splitlines()[-10:]
                stage = self.stages.name(rank.number)
                return Failure(kind="died", ranks=[rank.number], stage=stage, reason=death, traceback=where)
        if not raised:
            return None
        _, first = min(raised, key=lambda failed: failed[0])
        alike = [other for _, other in raised if (other.stage, other.reason) == (first.stage, first.reason)]
        ranks = set().union(*(other.ranks for other in alike))
        return replace(alike[0], ranks=sorted(ranks))

    def _hang(self, seconds: float) -> Failure | None:
        slowest = self.stages.slowest()
        running = [rank for rank in self.ranks if not self._ended(rank)]
        behind = [rank for rank in running if self.stages.count(rank.number) == slowest] or running
        if not behind:
            return self._failure()
        for rank in behind:
            os.kill(self.pids[rank.number], signal.SIGUSR1)
        # A dump begins with the innermost frame, and ends with the host's own.
        _wait(lambda: all('"<string>"' in _tail(rank.file("stack")) for rank in behind), _DUMP_SECONDS)
        stacks = {rank.number: _tail(rank.file("stack")) for rank in behind}
        # Ranks inside a collective are only waiting for one that is not.
        stuck = [number for number, stack in stacks.items() if not in_collective(stack)] or list(stacks)
        reason = f"no end after {seconds:g} s"
        if in_collective(stacks[stuck[0]]) and len(stuck) < len(self.ranks):
            reason += ", in a collective that the other ranks never joined"
        where = _distinct_stacks({number: stacks[number] for number in stuck})
        return Failure(kind="hung", ranks=stuck, stage=self.stages.name(stuck[0]), reason=reason, traceback=where)

    def _kill(self) -> None:
        alive = [pid for number, pid in enumerate(self.pids) if number not in self.deaths]
        for pid in alive:
            os.kill(pid, signal.SIGKILL)
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        for pid in alive:
            os.waitpid(pid, 0)


def _distinct_stacks(dumps: dict[int, str]) -> list[str]:
    """The first few different tracebacks, since ranks may wait in different collectives."""
    first_rank: dict[tuple[str, ...], int] = {}
    for number, dump in dumps.items():
        first_rank.setdefault(tuple(dumped_at(dump)), number)
    lines = []
    for traceback, number in list(first_rank.items())[:_MOST_STACKS]:
        if len(first_rank) > 1:
            lines.append(f"Rank {number}:")
        lines += traceback
    return lines


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _OUTPUT_BYTES, 0))
        return file.read().decode(errors="replace")
    return ""
