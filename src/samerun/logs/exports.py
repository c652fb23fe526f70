"""What other tools' export buttons write: TensorBoard's JSON download, pandas' `to_json`, and W&B's CSV."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from samerun.core import words
from samerun.core.errors import UsageError
from samerun.logs.points import step_name

_INDEX = re.compile(r"\d{1,15}(?:\.0)?")
_TAG_IN_FILE_NAME = re.compile(r"(?<=-tag-).+?(?=(?: ?\(\d+\))?$)|(?:(?:train|val|eval|test)[_-])?loss")
_BOUNDS = ("__MIN", "__MAX")


def tensorboard_records(items: list[Any], file_name: str) -> list[dict[str, Any]] | None:
    """From [[wall time, step, value], ...]. Only the file's name holds the tag."""
    if not items or not all(isinstance(item, list) and len(item) == 3 for item in items):
        return None
    tag = _TAG_IN_FILE_NAME.search(posixpath.splitext(posixpath.basename(file_name))[0])
    return [{"wall_time": time, "step": step, tag[0] if tag else "value": value} for time, step, value in items]


def pandas_records(document: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """From a DataFrame saved by columns, by index or split. Its index counts the steps, unless a column does."""
    rows = _pandas_rows(document)
    if not rows:
        return None
    if step_name(rows[0][1], None, "") is not None:
        return [row for _, row in rows]
    return [{"step": index, **row} for index, row in rows]


def _pandas_rows(document: Mapping[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list):
        index = document.get("index", list(range(len(data))))
        is_grid = all(isinstance(row, list) and len(row) == len(names) for row in data)
        if not (is_grid and isinstance(index, list) and len(index) == len(data)):
            return []
        rows_by_name = [dict(zip(map(str, names), row, strict=True)) for row in data]
        return list(zip(index, rows_by_name, strict=True))
    if not all(isinstance(entry, dict) for entry in document.values()):
        return []
    if all(map(_INDEX.fullmatch, document)):
        return list(document.items())
    rows: dict[str, dict[str, Any]] = {}
    for name, column in document.items():
        for at, value in column.items():
            rows.setdefault(at, {})[name] = value
    return list(rows.items()) if all(map(_INDEX.fullmatch, rows)) else []


def wandb_columns(cells: dict[str, list[str]], run: str | None, file: str, notes: list[str]) -> dict[str, list[str]]:
    """One run's columns under their own names. W&B calls them `RUN - NAME`, and adds two bounds to each."""
    exported = [name for name in cells if " - " in name and cells.keys() >= {f"{name}__MIN", f"{name}__MAX"}]
    runs = sorted({name.rpartition(" - ")[0] for name in exported})
    if not runs:
        return cells
    if run is not None and run not in runs:
        raise UsageError(f"no run is named {run!r}; the table holds {words.some(runs)}", file=file)
    if run is None and len(runs) > 1:
        notes.append(f"the table holds {len(runs)} runs ({words.some(runs)}); --run-id names one")
        return cells
    columns = {name: column for name, column in cells.items() if " - " not in name}
    for name in exported:
        owner, _, own = name.rpartition(" - ")
        if owner == (run or runs[0]):
            columns[own] = cells[name]
            for bound in _BOUNDS:
                if cells[name + bound] != cells[name]:
                    columns[own + bound] = cells[name + bound]
    return columns
