"""What the launcher asks of the probe. It travels in an environment variable, and so reaches every rank."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

TRACE_VERSION = 1
MANIFEST = "samerun-trace.json"
# Markers in the trace folder, each followed by a pid. One counts only once it is not empty.
PARKED = "parked-"
SIGNALLED = "signalled-"
SNAPSHOT = "snapshot"
# A recording of modules is a folder within the trace's. Its markers are followed by a pid too.
MODULES = "modules"
MODULES_MANIFEST = "samerun-modules.json"
MODULES_VERSION = 1
DISK_BUDGET_GB = 20.0
ENDED = "ended-"
ENOUGH = "enough-"
ASKING = "asking-"
BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_VARIABLE = "SAMERUN_PROBE"


class MidSaveKill(NamedTuple):
    """A place inside a save. Its writes count from 1; write 0 is the moment after the update."""

    update: int
    rank: int
    write: int
    size: int | None = None
    """Stop when a file reaches this size. Without it, stop before the write."""


class PutBack(NamedTuple):
    """For an experiment: take one part of the state over from another process's snapshot."""

    part: str
    snapshot: str
    names: Sequence[str] = ()
    """Only these, if any are given."""
    updates: int = 1
    """In this many updates, from the first."""


class ModulePlan(NamedTuple):
    """For `locate`: watch the modules from step `first` to step `last`, and write to `folder`."""

    folder: str
    first: int
    last: int
    budget: float
    """How many bytes all ranks together may write."""
    reference: str | None = None
    """A's recording, to follow. Without it, this program is A."""
    answers: str | None = None
    """Where the launcher says how models pair through their weights."""
    noise: float = 0.0
    """The relative size of the noise to add to all that is fed."""
    is_launched: bool = False
    """True if the launcher ends the program after the last step, and no trace is wanted."""


class Plan(NamedTuple):
    """An *update* is one attempted step of one optimizer. Each process counts its own, from 1."""

    trace: str | None = None
    out: str | None = None
    seed: int | None = None
    warn_only: bool = False
    fill_memory: bool = True
    park: int | None = None
    """Stop after this update, and wait to be killed."""
    terminate: int | None = None
    """Receive SIGTERM after this update."""
    mid_save: MidSaveKill | None = None
    in_full_from: int | None = None
    """From this update on, record all that a restart's first updates record."""
    restart: bool = False
    op_trace: int | None = None
    """Trace every op and every line of the user's code that leads up to this update."""
    snapshot: int | None = None
    """Store the state with which this update begins, and from then on the batches."""
    put_back: Sequence[PutBack] = ()
    renamed: Sequence[tuple[str, str]] = ()
    """For `put_back`: a model's name in the snapshot and in this process, where the two differ."""
    seeds_only: bool = False
    """With `seed`: leave the kernels and the threads as they are."""
    modules: ModulePlan | None = None

    @property
    def snapshot_folder(self) -> str:
        return os.path.join(self.trace or "", SNAPSHOT)

    def environment(self, current: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [BOOT, current.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, _VARIABLE: json.dumps(self)}


def current_plan() -> Plan:
    plan = Plan(*json.loads(os.environ[_VARIABLE]))
    plan = plan._replace(put_back=[PutBack(*order) for order in plan.put_back])
    plan = plan._replace(modules=ModulePlan(*plan.modules)) if plan.modules else plan
    return plan._replace(mid_save=MidSaveKill(*plan.mid_save)) if plan.mid_save else plan
