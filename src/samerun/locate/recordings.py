"""A folder of recorded modules: what it is to hold, making it ready, and opening it."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.version import VERSION
from samerun.formats.base.files import MALFORMED, explain
from samerun.locate.records import check_records
from samerun.probe.modules.recording import Recording, journals_in
from samerun.probe.plan import MODULES, MODULES_MANIFEST, MODULES_VERSION
from samerun.storage.atomic import write_atomically

_STEPS = 5
_FORMAT = "samerun-modules"
_LARGEST_MANIFEST = 1 << 16
_MOST_RECORD_BYTES = 128 << 20
# A stored recording may be anyone's. Within these, parsing it takes less than 1 GB whatever it holds.
_MOST_STORED_BYTES = 64 << 20
_LONGEST_STORED_RECORD = 16 << 20
_MOST_STORED_VALUES = 4_000_000
_MOST_STORED_PROCESSES = 1024
_FEWER_RECORDS = "Record fewer --steps, micro-batches or ranks."


def steps_wanted(steps: int | None, at: int | None) -> range:
    """By default the first five, or just the one that `at` names."""
    for option, value in (("--steps", steps), ("--at", at)):
        if value is not None and value < 1:
            raise UsageError(f"{option} must be 1 or more, not {value}")
    first = at or 1
    return range(first, first + (steps or (1 if at else _STEPS)))


def steps_held(stored: Recording, steps: int | None, at: int | None) -> range:
    """By default, all that were recorded. Raises UsageError for any that were not."""
    if not stored.ranks:
        return steps_wanted(steps, at)
    process = stored.ranks[0].process
    held = range(process["first"], process["last"] + 1)
    if steps is None and at is None:
        return held
    wanted = steps_wanted(steps, at or held[0])
    if wanted[0] not in held or wanted[-1] not in held:
        fix = "Record again, with --steps and --at."
        raise UsageError(f"holds steps {held[0]} to {held[-1]} only", file=os.path.dirname(stored.folder), fix=fix)
    return wanted


def budget_in_bytes(gigabytes: float) -> float:
    if not gigabytes > 0:
        raise UsageError(f"--disk-budget must be more than 0 GB, not {gigabytes}")
    return gigabytes * 1e9


def prepare(folder: str | os.PathLike[str]) -> str:
    """Make the folder for a recording within `folder`, and give its path."""
    path = Path(folder, MODULES)
    path.mkdir(parents=True, exist_ok=True)
    manifest = {"format": _FORMAT, "version": MODULES_VERSION, "samerun": VERSION}
    write_atomically(path / MODULES_MANIFEST, json.dumps(manifest).encode())
    return str(path)


def open_stored(folder: str) -> Recording:
    """What `samerun run --record FOLDER --modules` left."""
    path = Path(folder, MODULES).absolute()
    if not (path / MODULES_MANIFEST).is_file():
        fix = "Make one with: samerun run --record DIR --modules -- COMMAND"
        raise UsageError("holds no recording of modules", file=folder, fix=fix)
    with _parsing(str(path / MODULES_MANIFEST)), (path / MODULES_MANIFEST).open("rb") as file:
        version = json.loads(file.read(_LARGEST_MANIFEST))["version"]
    if version != MODULES_VERSION:
        reason = f"is a recording of version {version!r:.20}, and this samerun reads version {MODULES_VERSION}"
        raise UnsupportedError(reason, file=folder, fix="Upgrade samerun.")
    _require_within_stored_limits(str(path))
    with _parsing(folder):
        recording = Recording(str(path))
        check_records(recording)
    if recording.ranks and len(recording.ranks) < recording.ranks[0].process["world"]:
        fix = "Copy each machine's files into it."
        raise DamageError("lacks some of its ranks", kind="missing", file=folder, fix=fix)
    return recording


def open_recording(folder: str) -> Recording:
    """What a program that this process started has left."""
    if sum(map(os.path.getsize, journals_in(folder))) > _MOST_RECORD_BYTES:
        raise _past_limit(f"{_MOST_RECORD_BYTES >> 20} MiB of records", folder)
    with _parsing(folder):
        return Recording(folder)


def last_whole_step(recording: Recording) -> int:
    """The last step that every rank has seen to its end. 0 if there is none."""
    if not recording.trains:
        return int(any(rank.passes for rank in recording.ranks))
    lasts = []
    for rank in recording.ranks:
        lasts.append(max((record["step"] for record in rank.records["step_end"]), default=0))
    return min(lasts)


def _require_within_stored_limits(folder: str) -> None:
    journals = journals_in(folder)
    if len(journals) > _MOST_STORED_PROCESSES:
        raise _past_limit(f"{_MOST_STORED_PROCESSES:,} processes", folder)
    if sum(map(os.path.getsize, journals)) > _MOST_STORED_BYTES:
        raise _past_limit(f"{_MOST_STORED_BYTES >> 20} MiB of records", folder)
    values = 0
    for path in journals:
        with open(path, "rb") as journal:
            for line in journal:
                if len(line) > _LONGEST_STORED_RECORD:
                    raise _past_limit(f"{_LONGEST_STORED_RECORD >> 20} MiB for one record", folder)
                values += 1 + sum(map(line.count, b"[{,:"))
                if values > _MOST_STORED_VALUES:
                    raise _past_limit(f"{_MOST_STORED_VALUES:,} values in its records", folder)


def _past_limit(limit: str, folder: str) -> UnsupportedError:
    return UnsupportedError(f"the recording is past the limit of {limit}", file=folder, fix=_FEWER_RECORDS)


@contextlib.contextmanager
def _parsing(file: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise DamageError(f"the recording is malformed ({explain(error)})", file=file) from None
