"""Running each save once, and each load of it."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
import re
import shutil
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from samerun.core.boxes import Box
from samerun.core.checkpoint import KeyPath
from samerun.core.progress import progress
from samerun.core.report import BLOCKING_CAUSES, Finding, blocked
from samerun.launch.ranks import Failure, JobOutcome, Launcher, imports_of
from samerun.roundtrip.explaining import explain
from samerun.roundtrip.fault_side import SavedFiles
from samerun.roundtrip.layouts import ParallelLayout
from samerun.roundtrip.loading import find_differences
from samerun.roundtrip.next_step import is_in_doubt, judge_gradients, judge_next_step
from samerun.roundtrip.results import Loader, Saver
from samerun.roundtrip.saving import judge_save
from samerun.roundtrip.snapshot import Snapshot
from samerun.roundtrip.task import Task
from samerun.roundtrip.wording import failure_finding

_JOBS = "samerun.roundtrip.ranks.jobs"
# torch imports the second when the first optimizer is made.
_IMPORTS = [_JOBS, "torch._dynamo"]
# torch and safetensors raise general classes with no errno, and a TypeError names its types only in its text.
# A save that failed for any other reason, such as a race to make a subfolder, must not get a second chance.
_WANTS_FILE = ("Is a directory", "IsADirectoryError", "File exists: '{}'", "{} cannot be opened")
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
    """One pair of layouts: saved in one, and loaded in the other."""

    save: ParallelLayout
    load: ParallelLayout
    findings: list[Finding] = field(default_factory=list)
    of_next_step: list[Finding] = field(default_factory=list)
    tensors: list[dict[str, Any]] = field(default_factory=list)
    per_rank: list[KeyPath] = field(default_factory=list)
    """Keys that could not be compared, since the layouts differ."""
    in_doubt: bool = False
    """Whether something differs that only the next step, in the layout of the save, can judge."""
    compared: bool = False
    skipped: bool = False
    seconds: float = 0.0

    @property
    def verdict(self) -> str:
        if self.skipped:
            return "skipped"
        if any(finding.severity == "error" for finding in self.findings):
            return "fail"
        if any(finding.cause in BLOCKING_CAUSES for finding in self.findings):
            return "inconclusive"
        return "pass" if self.compared else "not_run"


@dataclass
class SaveResult:
    saver: Saver
    findings: list[Finding]
    files: SavedFiles | None = None
    """None if there is nothing to load."""


class Matrix:
    def __init__(self, hosts: Hosts, task: Task, timeout: float) -> None:
        """`task` holds what all jobs share, and the folder to work in."""
        self.saves: dict[ParallelLayout, SaveResult] = {}
        self.cells: dict[tuple[ParallelLayout, ParallelLayout], Cell] = {}
        """The pairs that were asked for, and each save's own layout where another pair needed it."""
        self.unsupported: dict[ParallelLayout, str] = {}
        self.devices: set[str] = set()
        self._hosts, self._task, self._timeout = hosts, task, timeout
        self._imports = imports_of(task.case)
        self._unbuilt: dict[ParallelLayout, Finding] = {}
        self._largest_world = 0
        self._numbers = itertools.count()
        self._as_file = self._as_str = self._stopped = False

    def run(self, saves: list[ParallelLayout], loads: list[ParallelLayout]) -> list[Cell]:
        # All jobs use one kind of device: a save on the CPU does not say what belongs on a GPU.
        self._largest_world = max(layout.world for layout in (*saves, *loads))
        with progress("saving and loading", len(saves) * (len(loads) + 1)) as advance:
            for layout in saves:
                self.saves[layout] = self._save(layout)
                advance(1)
            asked = []
            for pair in itertools.product(saves, loads):
                asked.append(self._cell(*pair))
                advance(1)
            # These come last, so that a hang in a pair that nobody asked for stops none of the others.
            for cell in asked:
                if cell.save != cell.load and cell.compared and cell.verdict != "fail":
                    cell.findings += _shown_by(self._cell(cell.save, cell.save), cell, asked=cell.save in loads)
        return asked

    def _save(self, layout: ParallelLayout) -> SaveResult:
        task = self._new_task(layout)
        path = task.folder.with_suffix(".files") / "checkpoint"
        (path.parent if self._as_file else path).mkdir(parents=True)
        saver = Saver(dataclasses.replace(task, path=str(path) if self._as_str else path))
        if self._stopped:
            return SaveResult(saver, [])
        failure = self._run(self._hosts.saving, "train_and_save", saver.task).failure
        if failure:
            if self._try_another_path(failure, saver.task):
                return self._save(layout)
            return SaveResult(saver, [self._failed(failure, layout, "save")])
        if layout in self.unsupported:
            return SaveResult(saver, [])
        return SaveResult(saver, judge_save(saver), SavedFiles(saver))

    def _try_another_path(self, failure: Failure, task: Task) -> bool:
        """`path` is an empty folder, as a Path, unless the first save wants a file, or any call wants a string."""
        if failure.stage not in ("save", "load"):
            return False
        before = self._as_file, self._as_str
        if not any(save.files for save in self.saves.values()):
            self._as_file |= any(sign.format(task.path) in failure.reason for sign in _WANTS_FILE)
        self._as_str |= bool(_WANTS_STR.search(failure.reason))
        return before != (self._as_file, self._as_str)

    def _cell(self, save_layout: ParallelLayout, layout: ParallelLayout) -> Cell:
        if (save_layout, layout) in self.cells:
            return self.cells[save_layout, layout]
        save, started = self.saves[save_layout], time.monotonic()
        cell = self.cells[save_layout, layout] = Cell(save=save_layout, load=layout, findings=list(save.findings))
        if layout in self._unbuilt and save.files:
            cell.findings.append(self._unbuilt[layout])
        elif save.files and not self._stopped and layout not in self.unsupported:
            loader, failure = self._load(save.saver, layout, record_next_step=layout == save_layout)
            if loader.reached("loaded"):
                self._judge(cell, save, loader, failure)
            elif failure:
                cell.findings.append(save.files.blame_failure(self._failed(failure, layout, "load")))
            shutil.rmtree(loader.task.folder)
        cell.skipped = save_layout in self.unsupported or layout in self.unsupported
        cell.seconds = time.monotonic() - started
        return cell

    def _judge(self, cell: Cell, save: SaveResult, loader: Loader, failure: Failure | None) -> None:
        assert save.files
        found = find_differences(save.saver, loader, self._per_rank())
        findings, cell.tensors = explain(found, save.saver, loader)
        cell.findings += map(save.files.blame, findings)
        cell.compared, cell.per_rank = True, list(found.kinds.get("per_rank", ()))
        if cell.verdict == "fail":
            return  # the next step starts from the wrong state, so it has nothing to add
        load_again = functools.partial(self._step_after_another_load, save.saver, cell.load)
        if failure:
            cell.findings.append(self._failed(failure, cell.load, "load"))
        elif cell.save == cell.load:
            findings = judge_next_step(save.saver, loader, load_again)
            cell.of_next_step = [save.files.blame(each) if each.cause == "not_loaded" else each for each in findings]
            cell.findings += cell.of_next_step
        else:
            cell.in_doubt = is_in_doubt(save.saver, loader)
            cell.findings += judge_gradients(save.saver, loader, load_again)

    def _step_after_another_load(
        self, saver: Saver, layout: ParallelLayout, zero_gradients: Collection[KeyPath] = ()
    ) -> Snapshot | None:
        loader, failure = self._load(saver, layout, zero_gradients=zero_gradients)
        return None if failure else loader.stepped

    def _load(self, saver: Saver, layout: ParallelLayout, **options: Any) -> tuple[Loader, Failure | None]:
        """`options` are fields of the task."""
        path = str(saver.task.path) if self._as_str else saver.task.path
        task = dataclasses.replace(self._new_task(layout), path=path, **options)
        # In another layout a rank may rightly keep its own generator as it was built.
        spared = set() if layout == saver.task.layout else self._per_rank()
        outcome = self._run(self._hosts.loading, "fill_and_load", task, _first_items(saver.trained), spared)
        if outcome.failure and self._try_another_path(outcome.failure, task):
            return self._load(saver, layout, **options)
        return Loader(task), outcome.failure

    def _per_rank(self) -> set[KeyPath]:
        paths: set[KeyPath] = set()
        for save in self.saves.values():
            if save.files:
                paths |= save.saver.per_rank
        return paths

    def _new_task(self, layout: ParallelLayout) -> Task:
        folder = self._task.folder / str(next(self._numbers))
        folder.mkdir()
        return dataclasses.replace(self._task, layout=layout, folder=folder)

    def _run(self, host: Launcher, job: str, task: Task, *arguments: object) -> JobOutcome:
        world = task.layout.world
        outcome = host.run(
            f"{_JOBS}:{job}",
            task,
            *arguments,
            world=world,
            timeout=self._timeout,
            imports=self._imports,
            gpus_needed=self._largest_world,
        )
        self.devices.add(outcome.device)
        reasons = [reason for reason in map(pickle.loads, outcome.results) if reason is not None]
        if reasons:
            self.unsupported[task.layout] = reasons[0]
        return outcome

    def _failed(self, failure: Failure, layout: ParallelLayout, after: str) -> Finding:
        finding = failure_finding(failure, after)
        # Each further hang would cost another time-out, and a case that cannot be imported stays so.
        self._stopped |= failure.kind == "hung" or failure.stage == "start"
        if failure.stage == "build":
            self._unbuilt[layout] = finding
        return finding


def _shown_by(same: Cell, cell: Cell, *, asked: bool) -> list[Finding]:
    """The findings that `cell`, which loads in another layout, takes from `same`, a load in the save's own."""
    findings = same.of_next_step if cell.in_doubt else []
    # A pair that was asked for reports its own findings. One that was not may fail to load without blame.
    if not asked and same.compared:
        findings = same.findings
    errors = [each for each in findings if each.severity == "error"]
    if errors:
        note = f" A load at {cell.save} shows this."
        return [dataclasses.replace(each, message=each.message + note) for each in errors]
    if not asked and same.verdict != "pass" and (cell.in_doubt or cell.per_rank):
        message = f"Part of the state can be judged only by a load at {cell.save}, and that gave no answer."
        return [blocked(message, fix=f"Add --load {cell.save} to see why.")]
    return []


def _first_items(record: Snapshot) -> dict[KeyPath, bytes]:
    """The bytes of each tensor's first element, which its junk must not equal. A wide float hardly ever would."""
    items = {}
    for path in record.copies:
        leaf = record.first(path)
        if leaf.dtype and all(leaf.shape) and leaf.dtype not in ("float32", "float64"):
            origin = Box((0,) * len(leaf.shape), (1,) * len(leaf.shape))
            items[path] = record.read(path, box=origin).tobytes()
    return items
