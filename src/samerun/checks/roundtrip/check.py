"""The arguments of the check."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from samerun.checks.roundtrip.layouts import Layout, parse_layouts
from samerun.checks.roundtrip.matrix import Hosts, Matrix, start_hosts
from samerun.checks.roundtrip.summary import summarise
from samerun.checks.roundtrip.task import Task
from samerun.core.errors import NotFoundError, UsageError
from samerun.core.globs import Patterns, as_tuple
from samerun.core.report import Report, check


@check
def roundtrip(
    case: str | os.PathLike[str],
    *,
    save: str | Iterable[str] = (),
    load: str | Iterable[str] = (),
    steps: int = 3,
    timeout: float = 120,
    ignore: Patterns = (),
) -> Report:
    """Train and save in each `save` layout, load in each `load` layout, and compare with the live state at the save.

    `case` is a Python file that defines `build(mesh)` and `step(state)`, and may define `save(state, path)` and
    `load(state, path)`. A layout is a string such as "dp=2,tp=2". `timeout` is in seconds, for each call of these.
    """
    return run_case(None, case, parse_layouts(save), parse_layouts(load), steps, timeout, as_tuple(ignore))


def run_case(
    hosts: Hosts | None,
    case: str | os.PathLike[str],
    saves: list[Layout],
    loads: list[Layout],
    steps: int,
    timeout: float,
    ignore: tuple[str, ...],
) -> Report:
    """`hosts` that are already running can serve any number of cases."""
    name, file = os.fspath(case), Path(case).absolute()
    if not file.is_file():
        raise NotFoundError("is a folder, not a case file" if file.is_dir() else "no such file", file=name)
    if steps < 0:
        raise UsageError(f"--steps must be 0 or more, not {steps}")
    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}")
    with (
        tempfile.TemporaryDirectory(prefix="samerun-roundtrip-", ignore_cleanup_errors=True) as folder,
        contextlib.nullcontext(hosts) if hosts else start_hosts(file) as running,
    ):
        task = Task(case=file, layout=Layout(), steps=steps, ignore=ignore, folder=Path(folder), path=folder)
        matrix = Matrix(running, task, timeout)
        return summarise(matrix, matrix.run(saves, loads), task, name)
