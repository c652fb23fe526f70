"""Timing whole processes, and printing figures beside their targets."""

import compileall
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import samerun

SAMERUN = [sys.executable, "-m", "samerun"]
# Reading this project's own pyproject.toml is no part of the work.
DIFF = [*SAMERUN, "diff", "--no-config"]

# A child's peak memory starts from its parent's, so a small interpreter starts it and does the measuring.
_STOPWATCH = """
import os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
cpu = usage.ru_utime + usage.ru_stime
print(time.perf_counter() - started, usage.ru_maxrss, cpu, os.waitstatus_to_exitcode(status))
"""

# The floor for any reader: every core reads into a small reused buffer, and does nothing else.
_READ_ONLY = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
def read(unit):
    path, start = unit
    buffer, descriptor = bytearray(1 << 18), os.open(path, os.O_RDONLY)
    for offset in range(start, start + (1 << 25), len(buffer)):
        if os.preadv(descriptor, [buffer], offset) < len(buffer):
            break
    os.close(descriptor)
units = [(path, start) for path in sys.argv[1:] for start in range(0, os.path.getsize(path), 1 << 25)]
with ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(read, units))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} s of CPU, {self.megabytes:,.0f} MB"


def measure(command, *, repeats=5, status=0, before=None):
    """The median time and the peak memory of a whole process, which must exit with `status`."""
    _compile_package()
    costs = []
    for _ in range(repeats):
        if before:
            before()
        done = subprocess.run([sys.executable, "-S", "-c", _STOPWATCH, *map(str, command)], stdout=subprocess.PIPE)
        seconds, peak, cpu, code = done.stdout.split()
        if int(code) != status:
            raise SystemExit(f"{command} exited with {int(code)}, not {status}")
        costs.append(Cost(float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e3), float(cpu)))
    return _typical(costs)


def in_turn(*jobs, repeats=9, before=None):
    """As `measure`, for pairs of a command and its status. They take turns, so that a slow spell falls on all alike."""
    rounds = [[measure(job, repeats=1, status=status, before=before) for job, status in jobs] for _ in range(repeats)]
    return [_typical(costs) for costs in zip(*rounds, strict=True)]


def _typical(costs):
    seconds, megabytes, cpu_seconds = zip(*costs, strict=True)
    return Cost(statistics.median(seconds), max(megabytes), statistics.median(cpu_seconds))


@functools.cache
def _compile_package():
    """pip does this when it installs. In a checkout under PYTHONDONTWRITEBYTECODE, each start would compile again."""
    compileall.compile_dir(Path(samerun.__file__).parent, quiet=2)


def files_under(*paths):
    return [file for path in map(Path, paths) for file in [path, *path.rglob("*")] if file.is_file()]


def read_only(*paths):
    """The command that only reads these files or folders."""
    return [sys.executable, "-c", _READ_ONLY, *files_under(*paths)]


def evict(*paths):
    """Drop these files from the page cache."""
    for file in files_under(*paths):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def scratch():
    return tempfile.TemporaryDirectory(prefix="samerun-bench-")


@contextlib.contextmanager
def inputs(name, write):
    """A folder that `write(folder)` has filled. Under $BENCH_INPUTS, if that is set, it is kept for the next run."""
    with scratch() as temporary:
        folder = Path(os.environ.get("BENCH_INPUTS") or temporary, f"samerun-{name}")
        if not folder.exists():
            unfinished = folder.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            write(unfinished)
            unfinished.rename(folder)
        yield folder


def heading(title):
    print(f"\n## {title}\n\n| measure | figure | target |\n|---|---|---|", flush=True)


def row(measure, figure, target=""):
    print(f"| {measure} | {figure} | {target} |", flush=True)
