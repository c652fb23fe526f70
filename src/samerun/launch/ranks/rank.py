"""The life of one forked rank: join the process group, do the work, say how it went, and wait to be killed."""

import datetime
import faulthandler
import gc
import mmap
import os
import pickle
import pkgutil
import signal
import socket
import struct
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from samerun.launch.ranks.imports import imported_since
from samerun.launch.ranks.job import Failure, RankJob
from samerun.launch.ranks.stacks import one_line, raised_at
from samerun.launch.tree import TAGS

# The host keeps the time. A time-out inside a collective would blame the rank that waited.
_NEVER = datetime.timedelta(days=1)


class Stages:
    """How many stages each rank has entered, and the name of its latest, in memory that the forks share."""

    _NAME = struct.Struct("64p")

    def __init__(self, world: int) -> None:
        self._names = mmap.mmap(-1, world * self._NAME.size)
        self._counts = memoryview(mmap.mmap(-1, world * 4)).cast("I")

    def enter(self, rank: int, name: str) -> None:
        self._NAME.pack_into(self._names, rank * self._NAME.size, name.encode())
        self._counts[rank] += 1

    def name(self, rank: int) -> str:
        return str(self._NAME.unpack_from(self._names, rank * self._NAME.size)[0].decode()) or "start"

    def count(self, rank: int) -> int:
        return self._counts[rank]

    def slowest(self) -> int:
        return min(self._counts)


@dataclass
class Rank:
    number: int
    job: RankJob
    device: str
    folder: Path
    stages: Stages
    _store: object = None

    def enter(self, stage: str) -> None:
        """Begin a stage, with a time-out of its own, once every rank has ended the last. This uses no collective."""
        self.stages.enter(self.number, stage)
        while self.stages.slowest() < self.stages.count(self.number):
            time.sleep(0.005)

    def fail(
        self, reason: str, traceback: list[str], ranks: list[int] | None = None, *, expected: bool = False
    ) -> None:
        """Fail the job. The work may go on to clean up, but only has a moment for that."""
        stage = self.stages.name(self.number)
        ranks = ranks or [self.number]
        failure = Failure(
            kind="raised", ranks=ranks, stage=stage, reason=reason, traceback=traceback, expected=expected
        )
        if not self.file("failure").exists():
            self._write("failure", (time.monotonic(), failure))

    def file(self, kind: str) -> Path:
        return self.folder / f"{self.number}.{kind}"

    def read(self, kind: str) -> Any:
        return pickle.loads(self.file(kind).read_bytes()) if self.file(kind).exists() else None

    def run(self, server: socket.socket) -> NoReturn:
        """In the forked process: do the job's work, write its result or failure, and wait to be killed."""
        pid, exit_now, modules = os.getpid(), os._exit, set(sys.modules)
        try:
            result = None
            try:
                self._detach()
                self._inherit()
                self._join(server)
                result = pkgutil.resolve_name(self.job.work)(self, *pickle.loads(self.job.arguments))
                # As at any exit, so that a save in the background can end.
                threading._shutdown()  # type: ignore[attr-defined]
            except BaseException as error:
                if os.getpid() != pid:  # the user's code forked, and this is how that child ends
                    code = error.code if isinstance(error, SystemExit) else 1
                    exit_now(code if isinstance(code, int) else int(code is not None))
                self._raised(error)
            if self.number == 0:
                self._write("imports", imported_since(modules))
            self._write("result", result)
            while True:
                signal.pause()
        finally:
            exit_now(1)  # never return into the host's code

    def _detach(self) -> None:
        os.setpgid(0, 0)
        log = os.open(self.file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        stack = os.open(self.file("stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
        pid, exit_now = os.getpid(), os._exit

        def exit_with_stack(status: int) -> NoReturn:
            if os.getpid() == pid:
                faulthandler.dump_traceback(stack, all_threads=False)
            exit_now(status)

        os._exit = exit_with_stack

    def _inherit(self) -> None:
        """Take the caller's environment, folder and import path, and fresh seeds, as a new process would."""
        tags = os.environ.get(TAGS, "")
        number, world = str(self.number), str(self.job.world)
        os.environ.clear()
        os.environ.update(self.job.environment, **{TAGS: tags})
        os.environ.update(RANK=number, LOCAL_RANK=number, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
        os.chdir(self.job.folder)
        sys.path[:] = self.job.path
        sys.path_importer_cache.clear()
        np.random.seed()
        torch.default_generator.seed()
        gc.enable()

    def _join(self, server: socket.socket) -> None:
        host, port = server.getsockname()
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        if self.device == "cuda":
            torch.cuda.set_device(self.number)
        if self.job.backend is None:
            # As under torchrun, the store is already there, and `init_process_group` only connects to it.
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            if self.number == 0:
                options: dict[str, Any] = {"master_listen_fd": server.detach(), "wait_for_workers": False}
                self._store = dist.TCPStore(host, port, is_master=True, use_libuv=False, **options)  # type: ignore[attr-defined]
        else:
            auto = "cpu:gloo,cuda:nccl" if self.device == "cuda" else "gloo"
            backend = auto if self.job.backend == "auto" else self.job.backend
            store = dist.FileStore(str(self.folder / "store"), self.job.world)  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=self.number, world_size=self.job.world, timeout=_NEVER)
        server.close()

    def _raised(self, error: BaseException) -> None:
        # DCP raises on every rank what went wrong on any, and keeps the originals.
        originals = getattr(error, "failures", None) if type(error).__name__ == "CheckpointException" else None
        if originals:
            original, stack = originals[min(originals)]
            reason = one_line(original)
            inside = "".join(stack.format()[-3:]).splitlines()
            outside = raised_at(error)
            end = next(i for i, line in enumerate(outside) if i and not line.startswith(" "))
            self.fail(reason, [*outside[:end], *inside, reason], sorted(originals))
        else:
            self.fail(one_line(error), raised_at(error))

    def _write(self, kind: str, content: object) -> None:
        self.file("partial").write_bytes(pickle.dumps(content))
        self.file("partial").rename(self.file(kind))
