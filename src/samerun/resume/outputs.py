"""What differs between the newest files of two runs. Nothing is judged here."""

import filecmp
import math
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from samerun.checkpoints import Options, compare
from samerun.core import words
from samerun.core.checkpoint import Checkpoint
from samerun.core.errors import DamageError, SamerunError
from samerun.core.numbers import numbers
from samerun.core.reader import Reader
from samerun.probe.folder import listing
from samerun.resume.contents import holds_tensors, open_unit, units
from samerun.resume.known import generator_keys, trainers_keys
from samerun.resume.saves import CheckpointFiles
from samerun.saves.families import family

ABSENT = ...
"""Stands for the value of a key that a file lacks."""
_PART = r"(?:rank|shard|part|proc|layer|worker|rng_state|random_states|(?<![a-z])r)[_-]?(\d+)"
_ALONE = "only one run has it"
_DAY_SECONDS = 86400
How = Literal["changed", "reshaped", "alone"]


class KeyDifference(NamedTuple):
    file: str
    key: str
    how: How
    text: str
    values: tuple[Any, Any] | None
    """None for a tensor."""
    is_generator: bool
    excuse: str | None
    """Why a known trainer's key may differ."""

    @property
    def name(self) -> tuple[str, str]:
        """The same in every save and every run."""
        return family(self.file), self.key


@dataclass
class Outputs:
    compared: list[str] = field(default_factory=list)
    different: list[KeyDifference] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Unreadable, or in the first folder only."""


def compare_outputs(a: str, b: str, ignored: Callable[[str], bool], layout: CheckpointFiles) -> Outputs:
    """Compare the newest file of each kind. Timestamps, and the runs' own folders in paths, do not count."""
    found, theirs = Outputs(), by_kind(b, layout)
    for kind, names in by_kind(a, layout).items():
        name = names[-1]
        if ignored(name):
            continue
        try:
            if not _same_bytes(a, name, b, theirs[kind][-1]):
                differences = _differences(a, name, b, theirs[kind][-1])
                found.different += [difference for difference in differences if not ignored(difference.key)]
        except (KeyError, SamerunError, OSError):
            found.skipped.append(name)
            continue
        if os.path.getsize(os.path.join(a, name)):
            found.compared.append(name)
    return found


def beyond_clocks(out: str, found: Outputs, differences: list[KeyDifference]) -> list[KeyDifference]:
    """Of what differs between two straight runs whose steps were not seen, that which may be what they train.

    That is tensors and lists of floats; and any value at all, if the files hold no tensor.
    """

    def is_array(difference: KeyDifference) -> bool:
        in_list = difference.key.rpartition(".")[2].isdigit()
        return difference.values is None or (in_list and isinstance(difference.values[0], float))

    used = [difference for difference in differences if not difference.is_generator]
    if used and not any(holds_tensors(os.path.join(out, name)) for name in found.compared):
        return used
    return list(filter(is_array, used))


def by_kind(out: str, layout: CheckpointFiles) -> dict[str, list[str]]:
    """What there is to open, oldest first, grouped by `kind_of`."""
    files = listing(out)
    names = [name for name in files if layout.admits(name) and not os.path.islink(os.path.join(out, name))]
    names.sort(key=lambda name: (files[name][1], words.natural(name)))
    kinds: dict[str, list[str]] = {}
    for unit in units(names):
        kinds.setdefault(kind_of(unit), []).append(unit)
    return kinds


def kind_of(name: str) -> str:
    """The same for one file of every save: a rank's or a shard's number is kept, and any other is not."""
    return f"{family(name)} {re.findall(_PART, name, re.IGNORECASE)}"


def plain_values(checkpoint: Checkpoint, out: str) -> dict[str, Any]:
    """By key, with a tensor that is one number or one count as that."""
    found = {value.key: value.value for value in checkpoint.values}
    for tensor in checkpoint.tensors:
        if not tensor.shape or (math.prod(tensor.shape) == 1 and "int" in tensor.dtype.name):
            found[tensor.key] = numbers(tensor.dtype, Reader(checkpoint.source).read(tensor.window())).item()
    return {_general(key, out): _general(value, out) for key, value in found.items()}


def same(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))


def describe(differences: list[KeyDifference]) -> str:
    first = differences[0]
    rest = f", and {len(differences) - 1:,} more" if len(differences) > 1 else ""
    return f"`{first.key}` in {first.file} ({first.text}){rest}"


def _differences(a: str, name: str, b: str, other: str) -> list[KeyDifference]:
    ours, theirs = open_unit(os.path.join(a, name)), open_unit(os.path.join(b, other))
    generators = generator_keys(ours) | generator_keys(theirs)
    excuses = trainers_keys(ours) | trainers_keys(theirs)
    found = []

    def add(key: str, how: How, text: str, values: tuple[Any, Any] | None) -> None:
        found.append(KeyDifference(name, key, how, text, values, key in generators, excuses.get(key)))

    first, second = plain_values(ours, a), plain_values(theirs, b)
    for key in first | second:
        x, y = first.get(key, ABSENT), second.get(key, ABSENT)
        if x is ABSENT or y is ABSENT:
            add(key, "alone", _ALONE, (x, y))
        elif not same(x, y) and not (_is_timestamp(x) and _is_timestamp(y)):
            add(key, "changed", "{}, not {}".format(*words.contrast(y, x)), (x, y))
    for key, (how, text) in _tensor_differences(ours, theirs).items():
        if _general(key, a) not in first and _general(key, b) not in second:
            add(key, how, text, None)
    return found


def _tensor_differences(a: Checkpoint, b: Checkpoint) -> dict[str, tuple[How, str]]:
    comparison = compare(a, b, Options(tensors_only=True, names=("the first run", "the other")))
    for finding in comparison.findings:
        if finding.cause == "unreadable":
            raise DamageError(finding.message)
    found: dict[str, tuple[How, str]] = {own["key"]: ("changed", own["explanation"]) for own in comparison.tensors}
    ours, theirs = ({tensor.key: f"{tensor.dtype.name}{list(tensor.shape)}" for tensor in x.tensors} for x in (a, b))
    for key in ours | theirs:
        if key not in ours or key not in theirs:
            found[key] = "alone", _ALONE
        elif ours[key] != theirs[key]:
            found[key] = "reshaped", f"{theirs[key]}, not {ours[key]}"
    return found


def _general(value: Any, out: str) -> Any:
    """Text with `{out}` in place of the folder of any run of this check."""
    if not isinstance(value, str) or "/out" not in value:
        return value
    return re.sub(rf"{re.escape(str(Path(out).parent.parent))}/[^/]+/out", "{out}", value)


def _is_timestamp(value: Any) -> bool:
    """True for about the present time, in seconds or down to nanoseconds."""
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64)
    return is_number and any(abs(value / 1000**power - time.time()) < _DAY_SECONDS for power in range(4))


def _same_bytes(a: str, name: str, b: str, other: str) -> bool:
    ours, theirs = Path(a, name), Path(b, other)
    if ours.is_dir():
        names = listing(str(ours)).keys()
        return names == listing(str(theirs)).keys() and not any(filecmp.cmpfiles(ours, theirs, names, False)[1:])
    if max(ours.stat().st_size, theirs.stat().st_size) < 4096:  # a pointer to the newest save may hold its whole path
        return ours.read_bytes().replace(os.fsencode(a), os.fsencode(b)) == theirs.read_bytes()
    return filecmp.cmp(ours, theirs, shallow=False)
