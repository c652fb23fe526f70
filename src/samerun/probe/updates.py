"""What every framework's probe shares: counting and writing updates, experiments, and stopping where the plan says."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from . import snapshots, stopping
from .files import FileHooks
from .journal import Journal, rank
from .plan import Plan
from .snapshots import Part

_FIRST_UPDATES = 4


class Updates:
    """For each update, a probe calls `exchange` as it begins, then `about_to_update`, `write` and `move_on`."""

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self.plan, self.journal = plan, journal
        self.files = FileHooks(plan.out, plan.mid_save, journal) if plan.out else None
        self.count = 0
        self._pid = -1

    @property
    def in_full(self) -> bool:
        """True if the update being made may be on either side of a restart, and so needs every digest."""
        opening = self.plan.restart and self.count < _FIRST_UPDATES
        return opening or self.count + 1 >= (self.plan.in_full_from or sys.maxsize)

    @property
    def is_resume_point(self) -> bool:
        """True if the update being made is the one at which whole state is stored, or put back."""
        return self.count + 1 == self.plan.snapshot or (not self.count and bool(self.plan.put_back))

    @property
    def is_experiment(self) -> bool:
        """True if what goes into the update being made is stored, or may be replaced."""
        return bool(self.plan.put_back) or self.count + 1 >= (self.plan.snapshot or sys.maxsize)

    def exchange(self, moment: str, parts: Mapping[str, Part]) -> None:
        """Put these parts back, or store them, if the plan asks. One that fails only costs a proof."""
        for name, part in parts.items():
            try:
                snapshots.exchange(self.plan, rank(), self.count + 1, moment, name, part)
            except Exception as error:
                print(f"samerun: the experiment goes without the {name}: {error!r}", file=sys.stderr)

    def list_files(self, backwards: int = 0) -> None:
        """Record which files of the output folder have changed."""
        if self.files and (changed := self.files.changed()):
            self.journal.write("files", update=self.count, backwards=backwards, changed=changed)

    def about_to_update(self) -> None:
        """A process that was to be killed in the save before has missed its place, and stops here."""
        if self.plan.mid_save and self.count == self.plan.mid_save.update:
            stopping.park(self.journal.folder, saving=True)

    def write(self, record: Mapping[str, Any], environment: Callable[[], dict[str, Any]]) -> None:
        """`record` holds any of the fields of `traces.records.Update`. What JSON lacks is written as text."""
        self.count += 1
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.journal.write("process", rank=rank(), environment=environment())
        snapshot = {"snapshot": self.plan.snapshot_folder} if self.count == self.plan.snapshot else {}
        self.journal.write("update", number=self.count, **record, **snapshot)

    def move_on(self) -> None:
        """Stop, if this is the place. Call it outside the journal's guard: the job's signal handler may raise here."""
        if self.count == self.plan.park:
            stopping.park(self.journal.folder, saving=True)
        if self.files:
            self.files.after_update(self.count)
        if self.count == self.plan.terminate:
            stopping.terminate(self.journal.folder)
