"""A command with every process that it starts. None of them outlives us, however we end."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import psutil

# torchrun gives each rank a session of its own, and daemons lose their parent, but all inherit the environment.
TAGS = "SAMERUN_TREE"
_PATIENCE_SECONDS = 10
_GONE = (psutil.Error, OSError)


class Tree:
    """Start `command` with Popen's options. Leaving the `with` block kills whatever still runs."""

    def __init__(self, command: Sequence[str], *, env: Mapping[str, str] | None = None, **options: Any) -> None:
        self._tag = secrets.token_hex(8)
        env = dict(os.environ if env is None else env)
        env[TAGS] = f"{env.get(TAGS, '')} {self._tag}"
        # The guard's input closes when we die, even by SIGKILL. It then runs this file, which kills the tree.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", 'read line; exec "$@"', "samerun-guard", sys.executable, "-P", __file__, self._tag],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self.root = subprocess.Popen(command, env=env, start_new_session=True, **options)
        except BaseException:
            self._dismiss_guard()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        self._dismiss_guard()

    def processes(self) -> list[psutil.Process]:
        return _members(self._tag, self.root.pid)

    def kill(self) -> None:
        _kill(self._tag, self.root.pid)
        self.root.wait()

    def freeze(self) -> list[psutil.Process]:
        """Hold every process still."""
        with contextlib.suppress(OSError):  # first those within reach: finding the rest is slow on a busy machine
            os.killpg(self.root.pid, signal.SIGSTOP)
        members = self.processes()
        _each(members, "suspend")
        return members

    def thaw(self) -> None:
        _each(self.processes(), "resume")

    def _dismiss_guard(self) -> None:
        self._guard.kill()
        self._guard.communicate()


def _members(tag: str, session: int | None) -> list[psutil.Process]:
    found: dict[int, psutil.Process] = {}
    children: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(*_GONE):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                children.setdefault(process.ppid(), []).append(process)
                if os.getsid(pid) == session or tag in process.environ().get(TAGS, ""):
                    found[pid] = process
    unvisited = list(found)
    while unvisited:
        for child in children.pop(unvisited.pop(), ()):
            found[child.pid] = child
            unvisited.append(child.pid)
    return list(found.values())


def _kill(tag: str, session: int | None) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (members := _members(tag, session)) and time.monotonic() < deadline:
        # All stop before any dies, so that no launcher sees a rank go and cleans up or starts another.
        _each(members, "suspend")
        _each(members, "kill")
        time.sleep(0.01)


def _each(processes: list[psutil.Process], action: str) -> None:
    for process in processes:
        with contextlib.suppress(*_GONE):
            getattr(process, action)()


if __name__ == "__main__":
    _kill(sys.argv[1], None)
