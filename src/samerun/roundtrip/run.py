"""One case, from its file to its report."""

import contextlib
import math
import os
import tempfile
from pathlib import Path

from samerun.core.errors import NotFoundError, UsageError
from samerun.core.report import Report
from samerun.roundtrip.layouts import ParallelLayout
from samerun.roundtrip.matrix import Hosts, Matrix, start_hosts
from samerun.roundtrip.summary import summarise
from samerun.roundtrip.task import Task


def run_case(
    hosts: Hosts | None,
    case: str | os.PathLike[str],
    saves: list[ParallelLayout],
    loads: list[ParallelLayout],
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
        task = Task(case=file, layout=ParallelLayout(), steps=steps, ignore=ignore, folder=Path(folder), path=folder)
        matrix = Matrix(running, task, timeout)
        return summarise(matrix, matrix.run(saves, loads), task, name)
