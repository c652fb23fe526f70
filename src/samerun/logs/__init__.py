"""Metric logs of any format, read as a Run."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from samerun.core.errors import UnsupportedError, UsageError
from samerun.core.series import Run
from samerun.logs import folders, memory
from samerun.logs.files import read_file
from samerun.logs.reading import Reading
from samerun.storage import Location, join, open_store

__all__ = ["Reading", "RunLike", "read_run", "runs_in"]

RunLike = Location | Mapping[str, Any]


def read_run(source: RunLike, reading: Reading) -> Run:
    """A log file, a run's folder, a URL of either, or series in memory."""
    # Logs hold NaN and huge values as data.
    with np.errstate(all="ignore"):
        if isinstance(source, Mapping):
            run = memory.read(source, reading)
        elif isinstance(source, str | os.PathLike):
            store = open_store(source)
            if store.single:
                run = read_file(store, next(iter(store.files())), reading)
            else:
                run = folders.read_folder(store, reading)
            store.assert_unchanged()
        else:
            raise UsageError(f"a run is a path, a URL or a dict of series, not {type(source).__name__}")
    if not run.series:
        fix = "Describe its lines with --pattern." if run.format == "console" else None
        raise UnsupportedError("; ".join(["the log holds no series", *run.notes]), file=run.location, fix=fix)
    return run


def runs_in(location: Location) -> list[Location]:
    """The runs that a folder holds side by side, or else the location itself."""
    store = open_store(location)
    parts = [""] if store.single else folders.split(store.files())
    return [join(location, part) if part else location for part in parts]
