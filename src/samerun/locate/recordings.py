"""A folder of recorded modules: what it is to hold, making it ready, and opening it."""

import json
import os
from pathlib import Path

from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.version import VERSION
from samerun.formats.base.files import MALFORMED, explain
from samerun.locate.records import check_records
from samerun.probe.modules.recording import Recording
from samerun.probe.plan import MODULES, MODULES_MANIFEST, MODULES_VERSION
from samerun.storage.atomic import write_atomically

DISK_BUDGET_GB = 20.0
_STEPS = 5
_FORMAT = "samerun-modules"
_LARGEST_MANIFEST = 1 << 16


def steps_wanted(steps: int | None, at: int | None) -> range:
    """By default the first five, or just the one that `at` names."""
    for option, value in (("--steps", steps), ("--at", at)):
        if value is not None and value < 1:
            raise UsageError(f"{option} must be 1 or more, not {value}")
    first = at or 1
    return range(first, first + (steps or (1 if at else _STEPS)))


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
    try:
        with (path / MODULES_MANIFEST).open("rb") as file:
            version = json.loads(file.read(_LARGEST_MANIFEST))["version"]
    except MALFORMED as error:
        raise DamageError(f"is malformed ({explain(error)})", file=str(path / MODULES_MANIFEST)) from None
    if version != MODULES_VERSION:
        reason = f"is a recording of version {version!r:.20}, and this samerun reads version {MODULES_VERSION}"
        raise UnsupportedError(reason, file=folder, fix="Upgrade samerun.")
    recording = open_recording(str(path))
    try:
        check_records(recording)
    except ValueError as error:
        raise DamageError(f"the recording is malformed ({explain(error)})", file=folder) from None
    if recording.ranks and len(recording.ranks) < recording.ranks[0].process["world"]:
        raise DamageError(
            "lacks some of its ranks", kind="missing", file=folder, fix="Copy each machine's files into it."
        )
    return recording


def open_recording(folder: str) -> Recording:
    try:
        return Recording(folder)
    except MALFORMED as error:
        raise DamageError(f"the recording is malformed ({explain(error)})", file=folder) from None


def last_whole_step(recording: Recording) -> int:
    """The last step that every rank has seen to its end. 0 if there is none."""
    if not recording.trains:
        return int(any(rank.passes for rank in recording.ranks))
    return min(max((record["step"] for record in rank.records["step_end"]), default=0) for rank in recording.ranks)
