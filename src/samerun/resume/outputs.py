"""Comparing the last checkpoints in two runs' folders, where paths, clocks and the like do not count."""

import filecmp
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samerun.checkpoints import Options, compare
from samerun.core import words
from samerun.core.checkpoint import Checkpoint, Tensor
from samerun.core.errors import DamageError, SamerunError
from samerun.probe.folder import listing
from samerun.resume.contents import items, open_unit, units
from samerun.resume.entries import ALONE, Entry, Kind
from samerun.resume.saves import Layout
from samerun.saves.families import family

_PART = r"(?:rank|shard|part|proc|layer|worker|rng_state|random_states|(?<![a-z])r)[_-]?(\d+)"
_MONTH_SECONDS = 30 * 86400


@dataclass
class Outputs:
    compared: list[str] = field(default_factory=list)
    different: list[Entry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Unreadable, or in one folder only."""
    minor: list[str] = field(default_factory=list)
    """Skipped too, but no part of a checkpoint."""
    excused: list[Entry] = field(default_factory=list)
    """These differ too, but are guessed to do no harm. A report must name them."""

    @property
    def is_whole(self) -> bool:
        return bool(self.compared) and not self.skipped

    def excuse(self, harmless: Callable[[Entry], bool]) -> None:
        self.excused += filter(harmless, self.different)
        self.different = [entry for entry in self.different if not harmless(entry)]

    def not_covered(self) -> list[str]:
        keys = words.some(list(dict.fromkeys(re.split(r"\.\d+(?:\.|$)", entry.key)[0] for entry in self.excused)), 6)
        notes = (
            (words.some(self.skipped + self.minor), "unreadable, or written by one run only"),
            (keys, "different in the last checkpoints, but taken for clocks, logs or unused random states"),
        )
        return [f"{names}: {why}" for names, why in notes if names]


def compare_outputs(a: str, b: str, ignored: Callable[[str], bool], layout: Layout) -> Outputs:
    """The newest of each kind of file or folder."""
    found, theirs = Outputs(), _newest(b, layout)
    for kind, name in _newest(a, layout).items():
        try:
            paths = os.path.join(a, name), os.path.join(b, theirs[kind])
            if not _same_bytes(*paths, a, b):
                entries = _entries(name, open_unit(paths[0]), open_unit(paths[1]), (a, b))
                found.different += [entry for entry in entries if not ignored(entry.key)]
            if os.path.getsize(paths[0]):
                found.compared.append(name)
        except (KeyError, SamerunError, OSError):
            found.skipped.append(name)
    found.excuse(lambda entry: entry.is_clock)
    return found


def _entries(file: str, a: Checkpoint, b: Checkpoint, folders: tuple[str, str]) -> list[Entry]:
    comparison = compare(a, b, Options())
    if damage := [finding for finding in comparison.findings if finding.cause == "unreadable"]:
        raise DamageError(damage[0].message)

    def general(text: object) -> str:
        """Keys may hold paths too, as those of Lightning's best models do."""
        return str(text).replace(folders[0], "{out}").replace(folders[1], "{out}")

    ours, theirs = ({general(item.key): item for item in items(side)} for side in (a, b))
    found: list[tuple[str, Kind, str]] = []
    for key in sorted(ours.keys() ^ theirs.keys(), key=words.natural):
        if isinstance(item := ours.get(key) or theirs[key], Tensor):
            found.append((key, "tensor", ALONE))
        elif key in ours:  # a restart may well note more than a first run does
            found.append((key, _kind_of(item.value), ALONE))
    told = {tensor["key"] for tensor in comparison.tensors}
    reshaped = [finding for finding in comparison.findings if finding.cause in ("shape", "dtype")]
    found += [(key, "tensor", f"another {f.cause}") for f in reshaped for key in f.keys if key not in told]
    found += [(t["key"], "tensor" if t["elements"] != 1 else "number", t["explanation"]) for t in comparison.tensors]
    for value in comparison.values:
        x, y = value["a"], value["b"]
        is_path = isinstance(y, str) and folders[1] in y and (not x or general(x) == general(y))
        if not is_path and not _is_timestamp(x):
            found.append((value["key"], _kind_of(x), f"{words.brief(y)}, not {words.brief(x)}"))
    return [Entry(file, general(key), kind, text) for key, kind, text in found]


def _kind_of(value: Any) -> Kind:
    return "count" if isinstance(value, int) else "number" if isinstance(value, float) else "text"


def _is_timestamp(value: Any) -> bool:
    """In seconds, or down to nanoseconds."""
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64)
    return is_number and any(abs(value / 1000**power - time.time()) < _MONTH_SECONDS for power in range(4))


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
