"""Comparing the last checkpoints in two runs' folders, where paths, clocks and the like do not count."""

import filecmp
import json
import os
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from samerun.checks.resume.saves import Layout, family
from samerun.compare.checkpoints import Options, compare
from samerun.core import words
from samerun.core.checkpoint import Checkpoint
from samerun.core.errors import DamageError, SamerunError
from samerun.formats import open_checkpoint
from samerun.probe.folder import listing


def _any_word(choices: str) -> str:
    return rf"(?<![a-z])({choices})s?(?![a-z])"


_CLOCKS = _any_word(
    "time|timestamp|ts|clock|date|elapsed|duration|runtime|wall|walltime|second|sec|speed|throughput|flo|memory|pid|host"
    "|hostname|path|dir|uuid|id|resume|resumed|restart|restarted|start|started|attempt|session|launch|log|history"
)
_RANDOM = _any_word("rng|random|generator|gen|prng|seed|torch|cuda|numpy|np|python|py")
# As NumPy and Python give their state: numbered parts, under the library's name.
_GLOBAL_STREAM = _any_word("numpy|np|python|py") + r"(_state)?(\.\d+)+$"
# What a job merely reports, and what would show in its steps if it mattered.
_REPORTED = _any_word("loss|losse|metric|acc|accuracy|loop|callback|loader|dataloader|sampler") + r"|[./]_"
_ARGUMENTS = _any_word("arg|argv|argument|config|cfg|conf|flag|option|setting|hparam|hyper_parameter")
_BY_RESULTS = "best|patience|bad|wait|stop|improv|skip|overflow|scale|cooldown|correct|clip"
_CAUSES = (
    ("hyperparameters", f"sched|{_any_word('lr')}|param_groups"),
    ("scaler", "scaler"),
    ("optimizer", _any_word("opt|optim|optimizer|momentum|velocity|exp_avg|adam")),
    ("rng", _any_word("rng|random|prng")),
    ("buffers", "running_|num_batches"),
)
# In a name such as `step5-loss0.31-seed1.pt`, these say nothing of what the file holds.
_LABEL = re.compile(r"(loss|acc|accuracy|metric|lr|seed)[=_-]*\d", re.IGNORECASE)
_STATUS = _any_word("status|progress|summary|stat|result|report|heartbeat")
_PART = r"(?:rank|shard|part|proc|layer|worker|rng_state|random_states|(?<![a-z])r)[_-]?(\d+)"
_WHOLE_FOLDER = (".metadata", "_METADATA", ".index.json", "manifest.ocdbt")
_MONTH_SECONDS = 30 * 86400

Kind = Literal["tensor", "count", "number", "text"]


class Entry(NamedTuple):
    """A tensor or value that differs."""

    file: str
    key: str
    kind: Kind
    text: str

    @property
    def name(self) -> tuple[str, str]:
        return family(self.file), self.key

    @property
    def cause(self) -> str:
        named = (cause for cause, pattern in _CAUSES if self._mentions(pattern))
        return next(named, "weights" if self.kind == "tensor" else "unknown")

    @property
    def is_count(self) -> bool:
        """Whether rounding cannot have changed it."""
        return self.kind == "count" and not self._mentions(_BY_RESULTS)

    @property
    def is_incidental(self) -> bool:
        """Whether it may differ between two straight runs of a job that repeats."""
        return self.kind == "text" or self.cause == "rng" or self._mentions(_GLOBAL_STREAM)

    @property
    def is_status(self) -> bool:
        """Whether its file may be meant for people, and not for the restart."""
        return self.file.endswith(".json") and re.search(_STATUS, self.file, re.IGNORECASE) is not None

    @property
    def is_argument(self) -> bool:
        """Whether it may be a copy of the command line."""
        return self.kind != "tensor" and self._mentions(_ARGUMENTS)

    @property
    def shows_in_steps(self) -> bool:
        """Whether it can be left to the comparison of steps, which knows if it has an effect."""
        if self.kind == "text" or self._mentions(_RANDOM):
            return True
        return "best" not in self.key and self._mentions(
            _any_word("loader|dataloader|sampler|losses") if self.kind == "tensor" else _REPORTED
        )

    def _mentions(self, pattern: str) -> bool:
        stem = _LABEL.sub("", PurePosixPath(self.file).stem)
        return re.search(pattern, f"{stem}/{self.key}", re.IGNORECASE) is not None


@dataclass
class Outputs:
    compared: list[str] = field(default_factory=list)
    different: list[Entry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Unreadable, or in one folder only."""

    @property
    def is_whole(self) -> bool:
        return bool(self.compared) and not self.skipped


def describe(entries: list[Entry]) -> str:
    rest = f", and {len(entries) - 1:,} more" if len(entries) > 1 else ""
    return f"`{entries[0].key}` in {entries[0].file} ({entries[0].text}){rest}"


def compare_outputs(a: str, b: str, ignored: Callable[[str], bool], layout: Layout) -> Outputs:
    """The newest of each kind of file or folder."""
    found, theirs = Outputs(), _newest(b, layout)
    for kind, name in _newest(a, layout).items():
        try:
            paths = os.path.join(a, name), os.path.join(b, theirs[kind])
            if not _same_bytes(*paths, a, b):
                entries = _entries(name, open_unit(paths[0]), open_unit(paths[1]), (a, b))
                found.different += [entry for entry in entries if not _is_clock(entry) and not ignored(entry.key)]
            if os.path.getsize(paths[0]):
                found.compared.append(name)
        except (KeyError, SamerunError, OSError):
            found.skipped.append(name)
    return found


def units(names: Collection[str]) -> list[str]:
    """What to open, in order: a sharded checkpoint as a folder, and anything else file by file."""
    folders = sorted({str(PurePosixPath(name).parent) for name in names if name.endswith(_WHOLE_FOLDER)}, key=len)
    found = (next((top for top in folders if top == "." or name.startswith(f"{top}/")), name) for name in names)
    return list(dict.fromkeys(found))


def open_unit(path: str) -> Checkpoint:
    """A JSON file is no checkpoint by itself, but it may hold a part of the state."""
    if not path.endswith(".json"):
        return open_checkpoint(path)
    try:
        with open(path, "rb") as file:
            state = json.load(file)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"is not JSON: {error}", file=path) from None
    return open_checkpoint(state if isinstance(state, dict) else {"value": state})


def _entries(file: str, a: Checkpoint, b: Checkpoint, folders: tuple[str, str]) -> list[Entry]:
    if flaws := a.flaws + b.flaws:
        raise flaws[0]
    comparison = compare(a, b, Options())
    alone = {tensor.key for tensor in a.tensors} ^ {tensor.key for tensor in b.tensors}
    entries = [Entry(file, key, "tensor", "only one run has it") for key in sorted(alone, key=words.natural)]
    reshaped = [finding for finding in comparison.findings if finding.cause in ("shape", "dtype")]
    told = {tensor["key"] for tensor in comparison.tensors}
    entries += [Entry(file, key, "tensor", f"another {f.cause}") for f in reshaped for key in f.keys if key not in told]
    for tensor in comparison.tensors:
        entries.append(
            Entry(file, tensor["key"], "tensor" if tensor["elements"] != 1 else "number", tensor["explanation"])
        )
    for value in comparison.values:
        x, y = value["a"], value["b"]
        same_path = isinstance(x, str) and x.replace(*folders) == y
        if not same_path and not _is_timestamp(x):
            entries.append(Entry(file, value["key"], _kind_of(x), f"{words.brief(y)}, not {words.brief(x)}"))
    return entries


def _kind_of(value: Any) -> Kind:
    return "count" if isinstance(value, int) else "number" if isinstance(value, float) else "text"


def _is_timestamp(value: Any) -> bool:
    """In seconds, or down to nanoseconds."""
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64)
    return is_number and any(abs(value / 1000**power - time.time()) < _MONTH_SECONDS for power in range(4))


def _is_clock(entry: Entry) -> bool:
    pattern = "history" if entry.kind == "tensor" else _CLOCKS
    return re.search(pattern, entry.key, re.IGNORECASE) is not None or entry.key.endswith("_at")


def _same_bytes(a: str, b: str, *folders: str) -> bool:
    if os.path.isdir(a):
        names = listing(a).keys()
        return names == listing(b).keys() and not any(filecmp.cmpfiles(a, b, names, shallow=False)[1:])
    if os.path.getsize(a) < 4096 and os.path.isfile(b):  # a pointer to the newest checkpoint may hold its whole path
        with open(a, "rb") as first, open(b, "rb") as second:
            return first.read().replace(os.fsencode(folders[0]), os.fsencode(folders[1])) == second.read(8192)
    return os.path.isfile(b) and filecmp.cmp(a, b, shallow=False)


def _newest(out: str, layout: Layout) -> dict[str, str]:
    """Numbers that name a rank or a shard tell files apart; any other says which save it is."""
    files = listing(out)
    names = [name for name in files if layout.admits(name) and not os.path.islink(os.path.join(out, name))]
    names.sort(key=lambda name: (files[name][1], words.natural(name)))
    return {f"{family(unit)} {re.findall(_PART, unit, re.IGNORECASE)}": unit for unit in units(names)}
