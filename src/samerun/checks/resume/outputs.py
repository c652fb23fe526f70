"""Comparing the last checkpoints in two runs' folders, where paths, clocks and the like do not count."""

import filecmp
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from samerun.checks.resume.saves import Layout, family
from samerun.compare.checkpoints import Options, compare
from samerun.core import words
from samerun.core.checkpoint import Checkpoint
from samerun.core.errors import SamerunError
from samerun.formats import open_checkpoint
from samerun.probe.folder import listing

_WORD = r"(?<![a-z])({})s?(?![a-z])"
_CLOCKS = _WORD.format(
    "time|timestamp|ts|clock|date|elapsed|duration|runtime|wall|walltime|second|sec|speed|throughput|flo|memory|pid|host"
    "|hostname|path|dir|uuid|id|resume|resumed|restart|restarted|start|started|attempt|session|launch|log|history"
)
# Of a job whose steps were compared: what it merely reports, and what shows in those steps if it matters.
_REPORTED = _WORD.format("loss|losses|metric|acc|accuracy|loop|callback|loader|dataloader|sampler") + r"|(^|\.)_"
_BY_RESULTS = "best|patience|bad|wait|stop|improv|skip|overflow|scale|cooldown|correct|clip"
_RANDOM = _WORD.format("rng|random|generator|gen|prng|seed")
_CAUSES = (
    ("hyperparameters", "sched|(?<![a-z])lr(?![a-z])|param_groups"),
    ("scaler", "scaler"),
    ("optimizer", _WORD.format("opt|optim|optimizer|momentum|velocity|exp_avg|adam")),
    ("rng", _RANDOM),
    ("buffers", "running_|num_batches"),
)
_WHOLE_FOLDER = (".metadata", "_METADATA", "_CHECKPOINT_METADATA", ".index.json", "manifest.ocdbt")


class Entry(NamedTuple):
    """A tensor or value that differs."""

    file: str
    key: str
    tensor: bool
    text: str
    whole_number: bool = False

    @property
    def name(self) -> tuple[str, str]:
        return family(self.file), self.key

    @property
    def cause(self) -> str:
        named = (cause for cause, pattern in _CAUSES if re.search(pattern, f"{self.file}/{self.key}", re.IGNORECASE))
        return next(named, "weights" if self.tensor else "unknown")

    @property
    def is_count(self) -> bool:
        """Whether rounding cannot have changed it."""
        return self.whole_number and not re.search(_BY_RESULTS, self.key, re.IGNORECASE)

    @property
    def shows_in_steps(self) -> bool:
        pattern = _RANDOM if self.tensor else f"{_RANDOM}|{_REPORTED}"
        return "best" not in self.key and re.search(pattern, f"{self.file}/{self.key}", re.IGNORECASE) is not None


@dataclass
class Outputs:
    compared: list[str] = field(default_factory=list)
    numbers: int = 0
    """How many tensors and values were compared, counting a pair of equal files as one."""
    different: list[Entry] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    @staticmethod
    def describe(entries: list[Entry]) -> str:
        rest = f", and {len(entries) - 1:,} more" if len(entries) > 1 else ""
        return f"`{entries[0].key}` in {entries[0].file} ({entries[0].text}){rest}"


def compare_outputs(a: str, b: str, ignored: Callable[[str], bool], layout: Layout | None = None) -> Outputs:
    """The newest of each kind of file or folder."""
    found = Outputs()
    ours, theirs = (_newest(out, layout or Layout(None)) for out in (a, b))
    for kind, name in ours.items():
        if kind not in theirs:
            found.missing.append(name)
            continue
        paths = os.path.join(a, name), os.path.join(b, theirs[kind])
        try:
            if not _same_bytes(*paths):
                _add(found, name, open_checkpoint(paths[0]), open_checkpoint(paths[1]), ignored)
            elif family(name) == (layout and layout.main) or os.path.getsize(paths[0]) > 256 or not layout:
                found.numbers += 1
            found.compared.append(name)
        except (SamerunError, OSError):
            found.unreadable.append(name)
    return found


def _add(found: Outputs, file: str, a: Checkpoint, b: Checkpoint, ignored: Callable[[str], bool]) -> None:
    if flaws := a.flaws + b.flaws:
        raise flaws[0]
    comparison = compare(a, b, Options())
    found.numbers += len(comparison.equal) + len(comparison.tensors) + comparison.values_compared
    alone = {tensor.key for tensor in a.tensors} ^ {tensor.key for tensor in b.tensors}
    entries = [Entry(file, key, True, "only one run has it") for key in sorted(alone, key=words.natural)]
    entries += [Entry(file, t["key"], _is_large(t), t["explanation"]) for t in comparison.tensors]
    entries += [
        Entry(
            file,
            value["key"],
            False,
            f"{words.brief(value['b'])}, not {words.brief(value['a'])}",
            type(value["a"]) is int,
        )
        for value in comparison.values
        if not (isinstance(value["a"], str | bytes) and isinstance(value["b"], str | bytes))
    ]
    for entry in entries:
        clock = re.search(_CLOCKS, entry.key, re.IGNORECASE) and (not entry.tensor or "history" in entry.key)
        if not clock and not ignored(entry.key):
            found.different.append(entry)


def _is_large(tensor: dict[str, object]) -> bool:
    return tensor["elements"] != 1


def _same_bytes(a: str, b: str) -> bool:
    if not os.path.isdir(a):
        return os.path.isfile(b) and filecmp.cmp(a, b, shallow=False)
    names = listing(a).keys()
    return names == listing(b).keys() and not any(filecmp.cmpfiles(a, b, names, shallow=False)[1:])


def _newest(out: str, layout: Layout) -> dict[str, str]:
    files = {name: stamp for name, stamp in listing(out).items() if layout.admits(name)}
    files = {name: stamp for name, stamp in files.items() if not os.path.islink(os.path.join(out, name))}
    return {_kind(unit): unit for unit in units(sorted(files, key=lambda name: (files[name][1], words.natural(name))))}


def units(names: Collection[str]) -> list[str]:
    """What to open, in order: a sharded checkpoint as a folder, and anything else file by file."""
    folders = sorted({str(PurePosixPath(name).parent) for name in names if name.endswith(_WHOLE_FOLDER)}, key=len)
    found = (next((top for top in folders if top == "." or name.startswith(f"{top}/")), name) for name in names)
    return list(dict.fromkeys(found))


def _kind(unit: str) -> str:
    """Numbers that name a rank or a shard tell files apart; any other says which save it is."""
    parts = re.findall(
        r"(?:rank|shard|part|proc|layer|worker|(?:rng_state|random_states)|(?<![a-z])r)[_-]?(\d+)", unit, re.IGNORECASE
    )
    return f"{family(unit)} {parts}"
