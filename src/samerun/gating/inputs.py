"""What `baseline` and `gate` share in reading runs: given times, and folders of configurations."""

import posixpath
from numbers import Real

from samerun.core.errors import UsageError
from samerun.core.series import MOST_SECONDS, Run
from samerun.logs import Reading, RunLike, console, read_run
from samerun.logs.folders import logs_by_kind, real_time_in
from samerun.storage import Location, join, open_store, subfolders_and_files


def with_time(run: Run, given: float | str | Location | None) -> Run:
    """Set the run's end-to-end time from seconds, or from a log with the `real` line of the shell's `time`."""
    if given is None:
        return run
    try:
        seconds, timer = float(given if isinstance(given, Real) else str(given)), "given"
    except ValueError:
        seconds, timer = _real_time(str(given)) or 0, "real"
        if not seconds:
            raise UsageError(
                "--e2e-time needs seconds, or a file with a line like 'real 1m2.5s'", file=str(given)
            ) from None
    if not 0 < seconds < MOST_SECONDS:
        raise UsageError(f"--e2e-time must be a positive number of seconds, not {given}")
    run.seconds, run.timer = seconds, timer
    return run


def _real_time(location: Location) -> float | None:
    store = open_store(location)
    return real_time_in(store, next(iter(store.files()))) if store.single else None


class Configurations:
    """A folder with a sub-folder, or a log file, for each configuration."""

    def __init__(self, location: Location) -> None:
        self.location = location
        folders, files = subfolders_and_files(location)
        self.folders = [name for name in folders if not name.startswith((".", "__"))]
        self.files: dict[str, list[str]] = {}
        logs = []
        for names in logs_by_kind(files).values():
            logs += names
        other_json = [name for name in files if name.endswith(".json") and name not in logs]
        for name in logs + other_json:
            self.files.setdefault(posixpath.splitext(name)[0], []).append(name)

    def names(self) -> list[str]:
        return sorted({*self.folders, *self.files})

    def locate(self, name: str) -> Location | None:
        """The folder or file of a configuration, or None. `name` may be a path of several levels."""
        first, _, rest = name.partition("/")
        if first in self.folders:
            folder = join(self.location, first)
            return Configurations(folder).locate(rest) if rest else folder
        return join(self.location, self.files[name][0]) if name in self.files else None

    def read(self, name: str, source: RunLike, reading: Reading) -> Run:
        """Read a configuration's run. NAME.log beside it gives its end-to-end time, as in JAX-Toolbox's results."""
        run = read_run(source, reading)
        for file in self.files.get(name, ()):
            seconds = _real_time(join(self.location, file)) if file.endswith(console.SUFFIXES) else None
            if seconds:
                run.seconds, run.timer = seconds, "real"
        return run
