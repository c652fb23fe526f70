"""This process's file in the trace: a JSON object a line, each in one write, so that a kill loses nothing."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.closed = False
        self._pid, self._path = -1, ""
        self._said: set[tuple[Any, ...]] = set()

    def write(self, kind: str, **fields: Any) -> None:
        if self.closed:
            return
        if self._pid != os.getpid():  # a forked child needs a file of its own
            self._pid = os.getpid()
            self._path = os.path.join(self.folder, f"{time.time_ns()}-{self._pid}.jsonl")
        line = json.dumps({"kind": kind, **fields}, separators=(",", ":"), default=str).encode() + b"\n"
        # A full disk must not crash the training. The trace then has a hole, which is never a pass.
        # No descriptor is kept, because the job may close ours and reuse its number.
        with contextlib.suppress(OSError), open(self._path, "ab", buffering=0) as file:
            file.write(line)

    def once(self, kind: str, **fields: Any) -> None:
        """`write`, unless this very record has been written."""
        record = (kind, *fields.values())
        if record not in self._said:
            self._said.add(record)
            self.write(kind, **fields)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Our errors go into the trace, not into the user's training."""
        try:
            yield
        except Exception as error:
            self.once("error", text=f"{type(error).__name__}: {error}"[:300])


def rank() -> int:
    cluster = _jax_cluster()
    return int(cluster.process_id) if cluster else _ask("get_rank", "RANK", 0)


def world_size() -> int:
    cluster = _jax_cluster()
    return int(cluster.num_processes) if cluster else _ask("get_world_size", "WORLD_SIZE", 1)


def _jax_cluster() -> Any:
    """None unless the job has called `jax.distributed.initialize`."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if getattr(state, "client", None) else None


def _ask(function: str, variable: str, default: int) -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and getattr(distributed, "is_initialized", bool)():
        return int(getattr(distributed, function)())
    given = os.environ.get(variable, "")
    return int(given) if given.isdigit() else default
