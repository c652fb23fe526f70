"""A folder of logs: which of its files hold the run, and whether it is one run or several."""

import posixpath
import re
from collections.abc import Collection

from samerun.core import words
from samerun.core.errors import UnsupportedError, UsageError
from samerun.core.series import Run, plain_name
from samerun.logs import console, events, mlflow, records, tables
from samerun.logs.files import read_file
from samerun.logs.reading import Reading
from samerun.storage import Store

_TRAINER_STATE = "trainer_state.json"
# Best first. A folder is read in the best format that it has.
_KINDS = ("trainer", "events", "checkpoint", "mlflow", "database", "wandb", "metrics", "table", "json", "console")
_PHASE = re.compile(r"(?:train|training|val|valid|validation|eval|evaluation|test|std(?:out|err))(?:_[a-z_]+)?")
_PART = re.compile(r"(?:checkpoint|rank|worker)_?\d+")
_NOT_LOGS = re.compile(r"(?:licen[cs]e|readme|notice|requirements|vocab|merges|debug)[^/]*$", re.IGNORECASE)
_JSON_LOG = re.compile(r"(?:metrics|history|log|golden_values|run)[^/]*\.json$")
_TAIL_BYTES = 1 << 16
_MOST_PARTS = 8


def _kind(name: str, mlflow_homes: Collection[str]) -> str | None:
    base = posixpath.basename(name).lower()
    if any(part.startswith(".") or part == "__MACOSX" for part in name.split("/")):
        return None
    if name.startswith(tuple(mlflow_homes)):
        return "mlflow"
    if base == _TRAINER_STATE:
        return "checkpoint" if re.search(r"checkpoint-\d+/[^/]*$", name) else "trainer"
    if events.is_event_file(name):
        return "events"
    if base.endswith(".wandb"):
        return "wandb"
    if re.fullmatch(r"ml(?:flow|runs).*\.(?:db|sqlite3?)", base):
        return "database"
    if base.endswith(tables.SUFFIXES + records.SUFFIXES):
        return "metrics" if base.partition(".")[0] in ("metrics", "progress") else "table"
    if _JSON_LOG.match(base):
        return "json"
    return "console" if base.endswith(console.SUFFIXES) and not _NOT_LOGS.match(base) else None


def logs_by_kind(names: Collection[str]) -> dict[str, list[str]]:
    """The files that may be logs, the best kind first."""
    homes = mlflow.run_folders(names)
    found: dict[str | None, list[str]] = {}
    for name in names:
        found.setdefault(_kind(name, homes), []).append(name)
    return {kind: sorted(found[kind], key=words.natural) for kind in _KINDS if kind in found}


def read_folder(store: Store, reading: Reading) -> Run:
    kinds = logs_by_kind(store.files())
    if not kinds:
        raise UnsupportedError("the folder holds no log that samerun knows by name", file=store.location)
    kind = "console" if reading.pattern and "console" in kinds else next(iter(kinds))
    names = kinds.pop(kind)
    if kind == "events":
        run = events.read(store, names)
    elif kind == "mlflow":
        run = mlflow.read_files(store, reading)
    else:
        if kind == "checkpoint":
            last_of_each_run = {re.sub(r"checkpoint-\d+/[^/]*$", "", name): name for name in names}
            names = list(last_of_each_run.values())
        if kind == "wandb":
            names = [name for name in names if "latest-run/" not in name] or names
        run = _merge(store, names, reading, skip_empty=kind == "console")
    run.location = store.location
    for name in kinds.pop("console", []):
        seconds = None if "/" in name else real_time_in(store, name)
        if seconds:
            run.seconds, run.timer = seconds, "real"
    kinds.pop("checkpoint", None)
    others = [names[0] for names in kinds.values()]
    if others:
        run.notes.append(f"other logs in the folder were not read ({words.some(others)})")
    return run


def real_time_in(store: Store, name: str) -> float | None:
    tail = store.read(name, max(store.size(name) - _TAIL_BYTES, 0))
    return console.real_time(tail.decode(errors="replace").replace("\r", "\n"))


def _merge(store: Store, names: list[str], reading: Reading, *, skip_empty: bool) -> Run:
    """The files as one run. They must hold different series, or be named after phases; else UsageError is raised."""
    names = [name for name in names if store.size(name)] if skip_empty else names
    parts = split(names)
    if len(parts) > _MOST_PARTS:
        raise _several_runs(store, parts)
    runs = {name: read_file(store, name, reading) for name in names}
    runs = {name: run for name, run in runs.items() if run.series} or runs
    if len(runs) == 1:
        return next(iter(runs.values()))
    merged = Run(location=store.location, format="console", series={})
    for name, run in runs.items():
        stem = posixpath.splitext(name)[0].partition("/")[0]
        for key, series in run.series.items():
            shared = sum(key in other.series for other in runs.values()) > 1
            if shared and "loss" in key.lower() and not _PHASE.fullmatch(plain_name(stem)):
                raise _several_runs(store, list(runs))
            whole = f"{stem}/{key}" if shared else key
            if merged.series.setdefault(whole, series) is not series:
                raise _several_runs(store, list(runs))
            if key in run.units:
                merged.units[whole] = run.units[key]
        for entry in run.dropped:
            is_renamed = f"{stem}/{entry.series}" in merged.series
            merged.dropped.append(entry._replace(series=f"{stem}/{entry.series}") if is_renamed else entry)
        merged.format = run.format
        merged.notes += [f"{name}: {note}" for note in run.notes]
        if run.seconds and run.seconds > (merged.seconds or 0):
            merged.seconds, merged.timer, merged.clock = run.seconds, run.timer, run.clock
    return merged


def _several_runs(store: Store, names: list[str]) -> UsageError:
    return UsageError(
        f"the folder holds several runs ({words.some(names)})", file=store.location, fix="Name one of them."
    )


def split(names: Collection[str]) -> list[str]:
    """The files or sub-folders that are each a run. [""] if the folder is one run."""
    kinds = logs_by_kind(names)
    if not kinds:
        return [""]
    kind, logs = next(iter(kinds.items()))
    if kind == "mlflow":
        return [home.rstrip("/") for home in mlflow.run_folders(names)]
    logs = [name for name in logs if "latest-run/" not in name] or logs
    # A run that was killed may have only a lesser kind of log, and leaving it out would go unnoticed.
    if kind == "trainer":
        logs = logs + kinds.get("events", []) + kinds.get("checkpoint", [])
    shared = posixpath.commonpath([posixpath.dirname(name) for name in logs])
    inside = [name.removeprefix(shared).lstrip("/") for name in logs]
    if kind in ("events", "trainer") and any("/" not in name for name in inside):
        return [""]
    children = list(dict.fromkeys(name.partition("/")[0] for name in inside))
    # Slurm's job.err belongs to its job.out.
    children = [child for child in children if re.sub(r"\.err$", ".out", child) not in set(children) - {child}]
    stems = [plain_name(posixpath.splitext(child)[0]) for child in children]
    if len(children) == 1 or any(_PHASE.fullmatch(stem) or _PART.fullmatch(stem) for stem in stems):
        return [""]
    return [posixpath.join(shared, child) for child in sorted(children, key=words.natural)]
