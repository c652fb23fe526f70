"""The two jobs: build, train and save; build, fill with junk and load. Each ends with the same further step."""

import concurrent.futures
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.distributed.device_mesh import init_device_mesh

from samerun.core.checkpoint import KeyPath
from samerun.core.errors import UsageError
from samerun.launch.ranks.imports import is_installed
from samerun.launch.ranks.rank import Rank
from samerun.probe.determinism import deterministic
from samerun.roundtrip.ranks import dcp
from samerun.roundtrip.ranks.kinds import CASE_MODULE_MARK
from samerun.roundtrip.ranks.snapshots import SnapshotWriter
from samerun.roundtrip.task import Task

# A restart that is seeded alike would hide whatever `build` draws at random and nobody saves.
_SAVER_SEED, _LOADER_SEED, _NEXT_STEP_SEED = 1, 2, 3


def train_and_save(rank: Rank, task: Task) -> str | None:
    """Build, train, save and step again. Returns the reason if the case does not support this layout."""
    case, state = _build(rank, task, _SAVER_SEED)
    if isinstance(state, NotImplementedError):
        return str(state)
    snapshots = SnapshotWriter(state, task.folder, rank.number, task.ignore)
    built = snapshots.record("built", data=False).leaves
    for number in range(task.steps):
        rank.enter(f"step {number + 1}")
        case.step(state)
    rank.enter("record")
    trained = snapshots.record("trained").leaves
    rank.enter("save")
    if hasattr(case, "save"):
        _wait_for(case.save(state, task.path))
    else:
        constants = {path: None for path, leaf in trained.items() if not leaf.dtype and built.get(path) == leaf}
        dcp.save(state, Path(task.path), snapshots.walk(), constants, _place(rank, task), rank.device)
    rank.enter("record")
    snapshots.record("saved")
    _step_again(rank, task, case, state, snapshots)
    return None


def fill_and_load(rank: Rank, task: Task, first_items: Mapping[KeyPath, bytes], spared: set[KeyPath]) -> str | None:
    """Build, fill with junk, load and step. Returns the reason if the case does not support this layout."""
    case, state = _build(rank, task, _LOADER_SEED)
    if isinstance(state, NotImplementedError):
        return str(state)
    snapshots = SnapshotWriter(state, task.folder, rank.number, task.ignore)
    snapshots.record("built", data=False)
    snapshots.fill_with_junk(first_items, spared)
    snapshots.record("junked", data=False)
    rank.enter("load")
    if hasattr(case, "load"):
        _wait_for(case.load(state, task.path))
    else:
        dcp.load(state, Path(task.path), snapshots.walk(), _place(rank, task), rank.device)
    rank.enter("record")
    snapshots.record("loaded")
    if task.zero_gradients:
        snapshots.zero_gradients(task.zero_gradients)
    _step_again(rank, task, case, state, snapshots)
    return None


def _build(rank: Rank, task: Task, seed: int) -> tuple[ModuleType, Any]:
    _seed(_SAVER_SEED)
    case = _import(task.case)
    mesh = init_device_mesh(rank.device, task.layout, mesh_dim_names=task.layout._fields)
    rank.enter("build")
    _seed(seed)
    try:
        state = case.build(mesh)
    except NotImplementedError as error:
        # One from inside a library is a fault, not a declaration.
        file = traceback.extract_tb(error.__traceback__)[-1].filename
        if is_installed(file) and file != str(task.case):
            raise
        return case, error
    if not isinstance(state, Mapping):
        raise UsageError(f"build(mesh) must return a dict of the things that have state, not {type(state).__name__}")
    return case, state


def _step_again(rank: Rank, task: Task, case: ModuleType, state: Any, snapshots: SnapshotWriter) -> None:
    rank.enter("next step")
    _seed(_NEXT_STEP_SEED)
    case.step(state)
    if task.record_next_step:
        rank.enter("record")
        snapshots.record("stepped")


def _import(file: Path) -> ModuleType:
    """Import the case under its file's name, so that its classes can be pickled, with its folder on the path."""
    name = file.stem.replace(".", "_")
    name = f"{name}_case" if name in sys.modules or name in sys.stdlib_module_names else name
    sys.path.insert(0, str(file.parent))
    sys.argv, sys.dont_write_bytecode = [str(file)], True
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec
    case = sys.modules[name] = importlib.util.module_from_spec(spec)
    setattr(case, CASE_MODULE_MARK, True)
    loader.exec_module(case)
    for function in ("build(mesh)", "step(state)"):
        if not callable(getattr(case, function.partition("(")[0], None)):
            raise UsageError(f"the case defines no {function}")
    return case


def _seed(seed: int) -> None:
    deterministic(seed, warn_only=True, fill_memory=False)


def _wait_for(result: object) -> None:
    """Wait for `result` if it is a future, as that of `dcp.async_save` is."""
    future = getattr(result, "upload_completion", result)
    if isinstance(future, concurrent.futures.Future):
        future.result()


def _place(rank: Rank, task: Task) -> str:
    return f"constants_of_rank{rank.number}_of_{task.layout.dp}x{task.layout.tp}"
