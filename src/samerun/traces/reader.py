"""Reading a trace's folder."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, overload

import msgspec

from samerun.core.errors import DamageError, ReadError, UnsupportedError
from samerun.probe.plan import MANIFEST, TRACE_VERSION
from samerun.traces import records
from samerun.traces.records import Fetch, Update

Ranks = Mapping[int, Sequence[Update]]

_HELD_UPDATES = 64
_decode = msgspec.json.Decoder(records.AnyRecord).decode


class _Manifest(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


class StoredUpdates(Sequence[Update]):
    """A rank's updates. They stay in their files, and only the last few that were asked for are held."""

    def __init__(self) -> None:
        self.places: list[tuple[Path, int]] = []
        self._read = functools.lru_cache(_HELD_UPDATES)(_read_update)

    def changed_by(self, change: Callable[[Update], Update]) -> "StoredUpdates":
        changed = StoredUpdates()
        changed.places = self.places
        changed._read = functools.lru_cache(_HELD_UPDATES)(lambda *place: change(self._read(*place)))
        return changed

    def __len__(self) -> int:
        return len(self.places)

    @overload
    def __getitem__(self, index: int) -> Update: ...
    @overload
    def __getitem__(self, index: slice) -> list[Update]: ...
    def __getitem__(self, index: int | slice) -> Update | list[Update]:
        if isinstance(index, slice):
            return [self._read(*place) for place in self.places[index]]
        return self._read(*self.places[index])


class Listings(NamedTuple):
    """The changes that one process saw in the output folder, and its own writes there."""

    seen: list[records.Files]
    writes: list[records.Write]


@dataclass
class Trace:
    ranks: dict[int, StoredUpdates] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    fetches: list[Fetch] = field(default_factory=list)
    listings: list[Listings] = field(default_factory=list)
    """One for each process that looked at the output folder."""
    reads: list[str] = field(default_factory=list)
    writes: list[list[records.Write]] = field(default_factory=list)
    """A list for each process that wrote."""
    appended: set[str] = field(default_factory=set)
    """The files that were opened to be appended to."""
    entropy: list[str] = field(default_factory=list)
    """The lines of the user's code that took a seed from the operating system."""
    op_trace: dict[int, list[records.Op | records.Draw]] = field(default_factory=dict)
    shared_ranks: set[int] = field(default_factory=set)
    """Ranks that several processes had. Their updates follow each other in order of start."""
    errors: list[str] = field(default_factory=list)
    stood_down: list[str] = field(default_factory=list)
    """Why the probe left a framework's steps unwatched."""

    @property
    def updates(self) -> Sequence[Update]:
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
        _add_process(trace, file)
    trace.ranks = dict(sorted(trace.ranks.items()))
    return trace


def _records(file: Path) -> Iterator[tuple[int, records.AnyRecord]]:
    """Each with its offset in the file."""
    offset = 0
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n"):  # else a kill cut it short
                try:
                    yield offset, _decode(line)
                except (ValueError, RecursionError) as error:
                    raise DamageError(f"line {number} is not a record: {error}", file=str(file)) from None
            offset += len(line)


def _read_update(file: Path, offset: int) -> Update:
    with file.open("rb") as lines:
        lines.seek(offset)
        try:
            return msgspec.json.decode(lines.readline(), type=Update)
        except ValueError:
            raise ReadError("changed while it was being read", file=str(file)) from None


def _add_process(trace: Trace, file: Path) -> None:
    process, numbers, places = None, [], []
    writes: list[records.Write] = []
    files: list[records.Files] = []
    ops: list[records.Op | records.Draw] = []
    for offset, record in _records(file):
        match record:
            case Update():
                numbers.append(record.number)
                places.append((file, offset))
                trace.fetches += record.fetches
            case records.Process():
                process = process or record
            case records.Write(op="append", file=str(name)):
                trace.appended.add(name)
            case records.Write():
                writes.append(record)
            case records.Op() | records.Draw():
                ops.append(record)
            case Fetch():
                trace.fetches.append(record)
            case records.Files():
                files.append(record)
            case records.Read():
                trace.reads.append(record.file)
            case records.Entropy() if record.text not in trace.entropy:
                trace.entropy.append(record.text)
            case records.Error(stood_down=True):
                trace.stood_down = list(dict.fromkeys([*trace.stood_down, record.text]))
            case records.Error() if record.text not in trace.errors:
                trace.errors.append(record.text)
    if numbers and (not process or numbers[-1] - numbers[0] + 1 != len(numbers)):
        raise DamageError("some of its records are missing", kind="incomplete", file=str(file))
    if process and numbers:
        if process.rank in trace.ranks:
            trace.shared_ranks.add(process.rank)
        if process.rank <= min(trace.ranks, default=process.rank):
            trace.environment = process.environment
        trace.ranks.setdefault(process.rank, StoredUpdates()).places += places
        trace.op_trace[process.rank] = ops
    for write in writes:
        write.background |= not numbers  # a process that does not train saves for one that does
    if writes:
        trace.writes.append(writes)
    if files:
        trace.listings.append(Listings(files, writes))


def step_numbers(updates: Sequence[Update]) -> list[int]:
    """Each update's step. A step ends where an optimizer comes round again, or a new one takes over for good."""
    optimizers = [update.optimizer for update in updates]
    last = {optimizer: index for index, optimizer in enumerate(optimizers)}
    steps: list[int] = []
    current: set[str] = set()
    known: set[str] = set()
    for index, optimizer in enumerate(optimizers):
        takes_over = optimizer not in known and all(last[name] < index for name in current)
        if not steps or optimizer in current or (takes_over and last[optimizer] > index):
            steps.append(steps[-1] + 1 if steps else 1)
            current.clear()
        else:
            steps.append(steps[-1])
        current.add(optimizer)
        known.add(optimizer)
    return steps


def epoch_starts(updates: Sequence[Update]) -> list[int]:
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
