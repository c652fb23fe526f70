"""Running each save once, and each load of it."""

import contextlib
import dataclasses
import itertools
import pickle
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from samerun.checks.roundtrip.blame import Witness
from samerun.checks.roundtrip.explaining import explain
from samerun.checks.roundtrip.layouts import Layout
from samerun.checks.roundtrip.loading import find_differences
from samerun.checks.roundtrip.saving import judge_save
from samerun.checks.roundtrip.sides import Loader, Saver
from samerun.checks.roundtrip.snapshot import Snapshot
from samerun.checks.roundtrip.stepping import is_in_doubt, judge_next_step
from samerun.checks.roundtrip.task import Task
from samerun.checks.roundtrip.wording import failure_finding, keys_of
from samerun.core.boxes import Box
from samerun.core.checkpoint import KeyPath
from samerun.core.progress import progress
from samerun.core.report import Finding
from samerun.launch.ranks import Failure, Launcher, Outcome, imports_of

_WORK = "samerun.checks.roundtrip.inside.work"
# torch imports the second when the first optimizer is made.
_IMPORTS = [_WORK, "torch._dynamo"]
_WANTS_FILE = re.compile(r"Is a directory|IsADirectoryError|FileExistsError|cannot be opened")
_WANTS_STR = re.compile(r"(TypeError|AttributeError).*Path")


class Hosts(NamedTuple):
    """Loads run in another interpreter than saves, with other string hashes and addresses, as after a real restart."""

    saving: Launcher
    loading: Launcher


@contextlib.contextmanager
def start_hosts(case: Path | None = None) -> Iterator[Hosts]:
    imports = [*_IMPORTS, *(imports_of(case) if case else ())]
    with Launcher(imports, hash_seed=1) as saving, Launcher(imports, hash_seed=2) as loading:
        yield Hosts(saving, loading)


@dataclass(kw_only=True)
class Cell:
    save: Layout
    load: Layout
    findings: list[Finding] = field(default_factory=list)
    of_next_step: list[Finding] = field(default_factory=list)
    tensors: list[dict[str, Any]] = field(default_factory=list)
    personal: list[KeyPath] = field(default_factory=list)
    """Keys that could not be compared, since the layouts differ."""
    compared: bool = False
    skipped: bool = False
    seconds: float = 0.0


@dataclass
class Save:
    saver: Saver
    findings: list[Finding]
    witness: Witness | None = None
    """None if there is nothing to load."""


class Matrix:
    def __init__(self, hosts: Hosts, task: Task, timeout: float) -> None:
        """`task` holds what all jobs share, and the folder to work in."""
        self.saves: dict[Layout, Save] = {}
        self.unsupported: dict[Layout, str] = {}
        self.devices: set[str] = set()
        self._hosts, self._task, self._timeout = hosts, task, timeout
        self._imports = imports_of(task.case)
        self._cells: dict[tuple[Layout, Layout], Cell] = {}
        self._unbuilt: dict[Layout, Finding] = {}
        self._loads: list[Layout] = []
        self._numbers = itertools.count()
        self._as_file = self._as_str = self._stopped = False

    def run(self, saves: list[Layout], loads: list[Layout]) -> list[Cell]:
        self._loads = loads
        with progress("saving and loading", len(saves) * (len(loads) + 1)) as advance:
            for layout in saves:
                self.saves[layout] = self._save(layout)
                advance(1)
            for pair in itertools.product(saves, loads):
                self._cell(*pair)
                advance(1)
        return [self._cells[pair] for pair in itertools.product(saves, loads)]

    def _save(self, layout: Layout) -> Save:
        task = self._new_task(layout)
        path = task.folder.with_suffix(".files") / "checkpoint"
        (path.parent if self._as_file else path).mkdir(parents=True)
        saver = Saver(dataclasses.replace(task, path=str(path) if self._as_str else path))
        if self._stopped:
            return Save(saver, [])
        outcome = self._run(self._hosts.saving, "train_and_save", saver.task)
        if failure := outcome.failure:
            if self._try_another_path(failure):
                return self._save(layout)
            return Save(saver, [self._failed(failure, layout, "save")])
        return Save(saver, []) if layout in self.unsupported else Save(saver, judge_save(saver), Witness(saver))

    def _try_another_path(self, failure: Failure) -> bool:
        """`path` is an empty folder, as a Path, unless the first save wants a file, or any call wants a string."""
        if failure.stage not in ("save", "load"):
            return False
        before = self._as_file, self._as_str
        if not any(save.witness for save in self.saves.values()):
            self._as_file |= bool(_WANTS_FILE.search(failure.reason))
        self._as_str |= bool(_WANTS_STR.search(failure.reason))
        return before != (self._as_file, self._as_str)

    def _cell(self, save_layout: Layout, layout: Layout) -> Cell:
        if cell := self._cells.get((save_layout, layout)):
            return cell
        save, started = self.saves[save_layout], time.monotonic()
        cell = self._cells[save_layout, layout] = Cell(save=save_layout, load=layout, findings=list(save.findings))
        if layout in self._unbuilt and save.witness:
            cell.findings.append(self._unbuilt[layout])
        elif save.witness and not self._stopped and layout not in self.unsupported:
            loader, failure = self._load(save.saver, layout)
            if loader.reached("loaded"):
                self._judge(cell, save, loader, failure)
            elif failure:
                cell.findings.append(save.witness.blame_failure(self._failed(failure, layout, "load")))
            shutil.rmtree(loader.task.folder)
        cell.skipped = save_layout in self.unsupported or layout in self.unsupported
        cell.seconds = time.monotonic() - started
        return cell

    def _judge(self, cell: Cell, save: Save, loader: Loader, failure: Failure | None) -> None:
        assert save.witness
        found = find_differences(save.saver, loader, self._personal())
        findings, cell.tensors = explain(found, save.saver, loader)
        cell.findings += map(save.witness.blame, findings)
        cell.compared, cell.personal = True, list(found.kinds.get("personal", ()))
        crash = [self._failed(failure, cell.load, "load")] if failure else []
        if any(finding.severity == "error" for finding in cell.findings):
            return  # the next step starts from the wrong state, so it has nothing to add
        if crash:
            cell.findings += crash
        elif cell.save == cell.load:
            findings = judge_next_step(save.saver, loader, lambda: self._step_of_another_load(save.saver))
            cell.of_next_step = [save.witness.blame(each) if each.cause == "not_loaded" else each for each in findings]
            cell.findings += cell.of_next_step
        else:
            cell.findings += self._settled_in_same_layout(cell, save.saver, loader)

    def _settled_in_same_layout(self, cell: Cell, saver: Saver, loader: Loader) -> list[Finding]:
        """What this cell cannot judge, a load in the layout of the save can, whether it was asked for or not."""
        findings = []
        if is_in_doubt(saver, loader):
            findings += self._cell(cell.save, cell.save).of_next_step
        if cell.personal and cell.save not in self._loads:
            keys = set(keys_of(cell.personal))
            findings += [each for each in self._cell(cell.save, cell.save).findings if keys & set(each.keys)]
        note = f" A load at {cell.save} shows this."
        return [dataclasses.replace(each, message=each.message + note) for each in findings if each.severity == "error"]

    def _step_of_another_load(self, saver: Saver) -> Snapshot | None:
        loader, failure = self._load(saver, saver.task.layout)
        return None if failure else loader.stepped

    def _load(self, saver: Saver, layout: Layout) -> tuple[Loader, Failure | None]:
        path = str(saver.task.path) if self._as_str else saver.task.path
        task = dataclasses.replace(self._new_task(layout), path=path)
        same = layout == saver.task.layout
        # In another layout a rank may rightly keep its own generator as it was built.
        spared = set() if same else self._personal()
        outcome = self._run(self._hosts.loading, "spoil_and_load", task, _first_items(saver.trained), spared, same)
        if outcome.failure and self._try_another_path(outcome.failure):
            return self._load(saver, layout)
        return Loader(task), outcome.failure

    def _personal(self) -> set[KeyPath]:
        return {path for save in self.saves.values() if save.witness for path in save.saver.personal}

    def _new_task(self, layout: Layout) -> Task:
        folder = self._task.folder / str(next(self._numbers))
        folder.mkdir()
        return dataclasses.replace(self._task, layout=layout, folder=folder)

    def _run(self, host: Launcher, job: str, task: Task, *arguments: object) -> Outcome:
        world = task.layout.world
        outcome = host.run(
            f"{_WORK}:{job}", task, *arguments, world=world, timeout=self._timeout, imports=self._imports
        )
        self.devices.add(outcome.device)
        if reasons := [reason for reason in map(pickle.loads, outcome.results) if reason is not None]:
            self.unsupported[task.layout] = reasons[0]
        return outcome

    def _failed(self, failure: Failure, layout: Layout, after: str) -> Finding:
        finding = failure_finding(failure, after)
        # Each further hang would cost another time-out, and a case that cannot be imported stays so.
        self._stopped |= failure.kind == "hung" or failure.stage == "start"
        if failure.stage == "build":
            self._unbuilt[layout] = finding
        return finding


def _first_items(record: Snapshot) -> dict[KeyPath, bytes]:
    """Only a whole number or a flag is at all likely to equal its junk."""
    leaves = ((path, record.first(path)) for path in record.copies)
    return {
        path: record.read(path, box=Box((0,) * len(leaf.shape), (1,) * len(leaf.shape))).tobytes()
        for path, leaf in leaves
        if leaf.dtype and all(leaf.shape) and leaf.dtype not in ("float32", "float64")
    }
