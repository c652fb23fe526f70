"""Which runs go into which baseline file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from samerun.core import words
from samerun.core.errors import DamageError, NotFoundError, UnsupportedError, UsageError
from samerun.core.series import Run
from samerun.gating import file as baseline_file
from samerun.gating.baseline import Baseline
from samerun.gating.inputs import Configurations, with_time
from samerun.logs import Reading, read_run, runs_in
from samerun.storage import Location, display, is_url, join, open_store, parent, write


@dataclass
class BaselinePlan:
    configuration: str | None
    target: Location | None
    sources: list[tuple[Configurations | None, Any]] = field(default_factory=list)
    """Each run or folder of runs, with the folder of configurations that it is in."""

    def read(self, reading: Reading, times: list[float | Location]) -> list[Run]:
        runs: list[Run] = []
        for folder, source in self.sources:
            parts = runs_in(source) if isinstance(source, str | os.PathLike) and not reading.run_id else [source]
            if folder and self.configuration and len(parts) == 1:
                runs.append(folder.read(self.configuration, parts[0], reading))
            else:
                runs += [read_run(part, reading) for part in parts]
            if isinstance(source, Mapping):
                runs[-1].location = f"run {len(runs)} in memory"
        if times and len(times) != len(runs):
            given, needed = words.count(len(times), "time"), words.count(len(runs), "run")
            raise UsageError(f"--e2e-time is given {given} for {needed}")
        for run, time in zip(runs, times, strict=False):
            with_time(run, time)
        return runs

    def earlier(self) -> Baseline | None:
        """The baseline now at the target, if any. Raises if another kind of file is there."""
        if self.target is None:
            return None
        try:
            store = open_store(self.target)
        except NotFoundError:
            return None
        if store.single and not any(store.files().values()):
            return None
        try:
            document = baseline_file.load(store, next(iter(store.files()))) if store.single else {}
        except (DamageError, UnsupportedError):
            document = {}
        if not baseline_file.is_ours(document):
            fix = "Choose another -o, or delete it."
            raise UsageError("it exists, and is not a samerun baseline", file=store.location, fix=fix)
        return baseline_file.from_document(document, store.location)


def write_with_folders(target: Location, data: bytes) -> None:
    if not is_url(target):
        os.makedirs(parent(target), exist_ok=True)
    write(target, data)


def plan(sources: list[Any], output: Location | None) -> list[BaselinePlan]:
    if output is None or not _wants_folder(output, sources):
        return [BaselinePlan(None, output, [(None, source) for source in sources])]
    if not all(map(_is_a_folder, sources)):
        message = "a folder of baselines needs folders with a sub-folder for each configuration"
        raise UsageError(message, file=display(output), fix="Give -o a file's name.")
    plans: dict[str, BaselinePlan] = {}
    for folder in map(Configurations, sources):
        names = folder.folders or folder.names()
        if not names:
            raise UsageError("the folder holds no configuration", file=display(folder.location))
        for name in names:
            if name not in plans:
                plans[name] = BaselinePlan(name, join(output, f"{name}.json"))
            plans[name].sources.append((folder, folder.locate(name)))
    return [plans[name] for name in sorted(plans, key=words.natural)]


def _is_a_folder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and not open_store(source).single


def _wants_folder(output: Location, sources: list[Any]) -> bool:
    """True if the output is or names a folder, or has no suffix while each source has sub-folders of runs."""
    text = os.fspath(output)
    if text.endswith("/") or os.path.isdir(text):
        return True
    if os.path.splitext(display(text))[1] or not all(map(_is_a_folder, sources)):
        return False
    return all(Configurations(source).folders and runs_in(source) != [source] for source in sources)
