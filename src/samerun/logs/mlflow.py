"""MLflow's local stores: a tree of text files, or one SQLite file."""

import contextlib
import os
import posixpath
import re
import sqlite3
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.series import MOST_SECONDS, Run, list_names
from samerun.logs.points import build_run, timing_from, whole_steps
from samerun.logs.reading import Reading
from samerun.logs.text import decode, read_whole
from samerun.storage import Store

SQLITE_MAGIC = b"SQLite format 3\0"

_COPY_BYTES = 16 << 20
_QUERY_SECONDS = 120
_Point = tuple[float, float, float]
"""Milliseconds since the epoch, the value and the step."""


def run_folders(names: Iterable[str]) -> list[str]:
    """The prefixes of the file store's runs that have metrics."""
    names = set(names)
    homes: set[str] = set()
    for name in names:
        homes.update(name[: found.start()] for found in re.finditer(r"(?<![^/])metrics/", name))
    return sorted(home for home in homes if f"{home}meta.yaml" in names and not re.search(r"\.trash/|models/m-", home))


def read_files(store: Store, reading: Reading) -> Run:
    runs = {}
    for home in run_folders(store.files()):
        text = decode(read_whole(store, f"{home}meta.yaml"), store.describe(f"{home}meta.yaml"))
        meta = {key: value.strip("'\" ") for key, value in re.findall(r"^(\w+): (.*)$", text, re.MULTILINE)}
        if meta.get("lifecycle_stage") != "deleted":
            runs[meta.get("run_id") or posixpath.basename(home[:-1])] = home, meta
    chosen = _choose({key: meta.get("run_name") for key, (_, meta) in runs.items()}, reading, store.location)
    home, meta = runs[chosen]
    points, notes = {}, list[str]()
    for name in store.files():
        if name.startswith(f"{home}metrics/") and not posixpath.basename(name).startswith("."):
            points[name.removeprefix(f"{home}metrics/")] = _file_points(store, name, notes)
    return _run(store.location, points, meta.get("start_time"), meta.get("end_time"), notes)


def _file_points(store: Store, name: str, notes: list[str]) -> list[_Point]:
    file = store.describe(name)
    *lines, rest = decode(read_whole(store, name), file).split("\n")
    if len(rest.split()) >= 3:
        lines.append(rest)
    elif rest.strip():
        notes.append(f"the last line of {name} is cut short, and was left out")
    points = []
    for number, line in enumerate(lines, 1):
        fields = line.split()
        if not fields:
            continue
        try:
            points.append((float(fields[0]), float(fields[1]), float(fields[2]) if len(fields) > 2 else 0))
        except (ValueError, IndexError):
            raise DamageError(f"line {number} is not a time, a value and a step: {line[:80]!r}", file=file) from None
    return points


def read_database(store: Store, name: str, reading: Reading) -> Run:
    """Read a copy of the database: SQLite would lock the user's file, and write beside it."""
    file = store.describe(name)
    with tempfile.TemporaryDirectory(prefix="samerun-") as folder:
        copy = os.path.join(folder, "mlflow.db")
        _copy(store, name, copy)
        if store.files().get(f"{name}-wal"):
            _copy(store, f"{name}-wal", f"{copy}-wal")
        try:
            with contextlib.closing(sqlite3.connect(copy)) as database:
                return _query(database, file, reading)
        except (sqlite3.Error, TypeError, ValueError, MemoryError) as error:
            raise DamageError(f"cannot be read as an MLflow database: {error}", file=file) from None


def _copy(store: Store, name: str, target: str) -> None:
    size = store.size(name)
    with open(target, "wb") as file:
        for offset in range(0, size, _COPY_BYTES):
            file.write(store.read(name, offset, min(_COPY_BYTES, size - offset)))


def _query(database: sqlite3.Connection, file: str, reading: Reading) -> Run:
    deadline = time.monotonic() + _QUERY_SECONDS
    database.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
    # A view in a table's place would run the file's own SQL.
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if not {"runs", "metrics"} <= tables:
        raise UnsupportedError("the database is not MLflow's: it has no tables of runs and metrics", file=file)
    query = "SELECT run_uuid, name, start_time, end_time FROM runs WHERE lifecycle_stage IS NOT 'deleted'"
    runs = {str(row[0]): row[1:] for row in database.execute(query)}
    chosen = _choose({key: row[0] for key, row in runs.items()}, reading, file)
    points: dict[str, list[_Point]] = {}
    query = "SELECT key, timestamp, value, step, is_nan FROM metrics WHERE run_uuid = ? ORDER BY timestamp, step"
    for key, when, value, step, is_nan in database.execute(query, (chosen,)):
        if is_nan:
            value = np.nan
        elif abs(value) > 1.79e308:  # MLflow stores an infinity as the largest float.
            value *= np.inf
        points.setdefault(str(key), []).append((float(when), float(value), float(step)))
    _, start, end = runs[chosen]
    return _run(file, points, start, end, [])


def _choose(runs: dict[str, Any], reading: Reading, file: str) -> str:
    matching = [key for key, name in runs.items() if reading.run_id in (None, key, name)]
    if len(matching) == 1:
        return matching[0]
    listed = list_names(f"{key} ({name})" for key, name in runs.items())
    if not matching and reading.run_id:
        raise UsageError(f"no run is named {reading.run_id!r}; the store has {listed}", file=file)
    raise UsageError(f"the store holds {len(matching)} runs: {listed}", file=file, fix="Choose one with --run-id.")


def _run(file: str, points: dict[str, list[_Point]], start: Any, end: Any, notes: list[str]) -> Run:
    arrays = {name: np.array(rows) for name, rows in points.items() if rows}
    logged = {name: (whole_steps(rows[:, 2], name, file), rows[:, 1]) for name, rows in arrays.items()}
    timing = {}
    # System metrics count their own samples, not training steps.
    timed = [name for name in arrays if not name.startswith("system/")]
    if timed:
        longest = max(timed, key=lambda name: len(arrays[name]))
        timing = timing_from(logged[longest][0], arrays[longest][:, 0] / 1000)
    with contextlib.suppress(TypeError, ValueError):
        seconds = (float(end) - float(start)) / 1000
        if 0 < seconds < MOST_SECONDS:
            timing.update(seconds=seconds, timer="log")
    return build_run(file, "mlflow", logged, notes, **timing)
