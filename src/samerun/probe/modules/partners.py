"""Which of A's modules each of B's stands for."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .recording import CallKey, RecordedPass

SAME = "same"
"""The same code in the same place. Any difference at its boundary is a fault."""
COPY = "copy"
"""Other code with the same weights. Its boundary may lie elsewhere, so only input and output both differing is one."""
PART = "part"
"""It has a part of a fused weight, or several fused. Only its input is A's."""
GUESS = "guess"
"""Paired by its place. Values are fed where they agree, and a difference only guides the blame."""


class ModulePair(NamedTuple):
    partners: list[str]
    trust: str


def answer_path(folder: str, model: int) -> str:
    """Where the launcher writes how it has paired a model through its weights."""
    return os.path.join(folder, f"model-{model}.json")


def calls_of(partners: list[str], passes: Sequence[RecordedPass]) -> list[CallKey]:
    """The calls of these modules in any of the passes, in order."""
    if len(partners) == 1:
        [module] = partners
        count = 0
        while any((module, count) in each.calls for each in passes):
            count += 1
        return [(module, ordinal) for ordinal in range(count)]
    keys = []
    for recorded in passes:
        keys += [key for key in recorded.calls if key[0] in partners]
    return list(dict.fromkeys(keys))


def unpaired_after(last: CallKey | None, source: RecordedPass, paired: set[str]) -> Iterator[CallKey]:
    """A's calls between `last` and the next call of a paired module that has no children: the places for a guess."""
    keys = list(source.calls)
    following = keys[keys.index(last) + 1 :] if last in source.calls else keys
    for position, key in enumerate(following):
        has_children = any(later[0].startswith(f"{key[0]}.") for later in following[position + 1 : position + 2])
        if has_children or not key[0]:
            continue
        if key[0] in paired:
            return
        yield key
