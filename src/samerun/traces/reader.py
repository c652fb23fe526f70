"""Reading a trace's folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from samerun.core.errors import DamageError, UnsupportedError
from samerun.probe.plan import MANIFEST, TRACE_VERSION
from samerun.traces import records
from samerun.traces.records import Fetch, Update

Ranks = dict[int, list[Update]]

_decode = msgspec.json.Decoder(records.AnyRecord).decode


class _Manifest(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


@dataclass
class Trace:
    ranks: Ranks = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    fetches: list[Fetch] = field(default_factory=list)
    files: list[records.Files] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    writes: list[list[records.Write]] = field(default_factory=list)
    """A list for each process that wrote."""
    background: bool = False
    """Whether anything but a training loop's own thread wrote."""
    entropy: list[str] = field(default_factory=list)
    """The lines of the user's code that took a seed from the operating system."""
    op_trace: dict[int, list[records.Op | records.Draw]] = field(default_factory=dict)
    shared_ranks: set[int] = field(default_factory=set)
    """Ranks that several processes had. Their updates follow each other in order of start."""
    errors: list[str] = field(default_factory=list)

    @property
    def updates(self) -> list[Update]:
        """The lowest rank's."""
        return self.ranks[min(self.ranks)] if self.ranks else []


def read_trace(folder: str | os.PathLike[str]) -> Trace:
    manifest = Path(folder, MANIFEST)
    try:
        version = msgspec.json.decode(manifest.read_bytes(), type=_Manifest).version
    except (ValueError, RecursionError) as error:
        raise DamageError(f"is not a trace's manifest: {error}", file=str(manifest)) from None
    if version > TRACE_VERSION:
        reason = f"is a trace of version {version}, but this samerun reads up to version {TRACE_VERSION}"
        raise UnsupportedError(reason, file=str(folder), fix="Upgrade samerun.")
    trace = Trace()
    for file in sorted(Path(folder).glob("*.jsonl")):
        _add_process(trace, _records(file), file)
    trace.ranks = dict(sorted(trace.ranks.items()))
    return trace


def _records(file: Path) -> list[records.AnyRecord]:
    found = []
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n"):  # else a kill cut it short
                try:
                    found.append(_decode(line))
                except (ValueError, RecursionError) as error:
                    raise DamageError(f"line {number} is not a record: {error}", file=str(file)) from None
    return found


def _add_process(trace: Trace, found: list[records.AnyRecord], file: Path) -> None:
    updates = [record for record in found if isinstance(record, Update)]
    process = next((record for record in found if isinstance(record, records.Process)), None)
    if updates and (not process or updates[-1].number - updates[0].number + 1 != len(updates)):
        raise DamageError("some of its records are missing", kind="incomplete", file=str(file))
    if process and updates:
        if process.rank in trace.ranks:
            trace.shared_ranks.add(process.rank)
        if process.rank <= min(trace.ranks, default=process.rank):
            trace.environment = process.environment
        trace.ranks.setdefault(process.rank, []).extend(updates)
        trace.op_trace[process.rank] = [record for record in found if isinstance(record, records.Op | records.Draw)]
    if writes := [record for record in found if isinstance(record, records.Write)]:
        trace.writes.append(writes)
        trace.background |= any(write.op != "remove" and (write.background or not updates) for write in writes)
    for record in found:
        match record:
            case Update():
                trace.fetches += record.fetches
            case Fetch():
                trace.fetches.append(record)
            case records.Files():
                trace.files.append(record)
            case records.Read():
                trace.reads.append(record.file)
            case records.Entropy() if record.text not in trace.entropy:
                trace.entropy.append(record.text)
            case records.Error() if record.text not in trace.errors:
                trace.errors.append(record.text)


def step_numbers(updates: list[Update]) -> list[int]:
    """Each update's step. A step ends where an optimizer comes round again, or a new one takes over for good."""
    last = {update.optimizer: index for index, update in enumerate(updates)}
    steps: list[int] = []
    current: set[str] = set()
    known: set[str] = set()
    for index, update in enumerate(updates):
        takes_over = update.optimizer not in known and all(last[name] < index for name in current)
        if not steps or update.optimizer in current or (takes_over and last[update.optimizer] > index):
            steps.append(steps[-1] + 1 if steps else 1)
            current.clear()
        else:
            steps.append(steps[-1])
        current.add(update.optimizer)
        known.add(update.optimizer)
    return steps


def epoch_starts(updates: list[Update]) -> list[int]:
    """The index of each epoch's first update, by the loader or else by a variable. Empty if neither tells."""
    opened: dict[int, int] = {}
    for index, update in enumerate(updates):
        if update.batch:
            opened.setdefault(update.batch.opened, index)
    if len(opened) > 1 and min(opened.values()) == 0:
        return list(opened.values())
    epochs = [update.epoch for update in updates]
    starts = [i for i in range(1, len(epochs)) if None not in epochs[i - 1 : i + 1] and epochs[i] != epochs[i - 1]]
    return [0, *starts] if starts else []
