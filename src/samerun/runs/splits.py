"""Two runs that cut a step's batch up differently, over other ranks or micro-batches.

No call then has its counterpart, so only what belongs to the whole job is compared.
"""

import dataclasses
from collections.abc import Sequence
from typing import overload

from msgspec.structs import replace

from samerun.core import words
from samerun.traces import summaries
from samerun.traces.reader import Trace
from samerun.traces.records import Update


def differ(a: Trace, b: Trace) -> bool:
    return a.ranks.keys() != b.ranks.keys() or a.updates[0].backwards != b.updates[0].backwards


def described(trace: Trace) -> str:
    passes = words.count(trace.updates[0].backwards, "backward pass", "backward passes")
    return f"{passes} on {words.count(len(trace.ranks), 'rank')}"


def is_sharded(trace: Trace) -> bool:
    """True unless every rank from 0 on is there, and holds the same weights after the first update."""
    if list(trace.ranks) != list(range(len(trace.ranks))):
        return True
    first, *others = (own[0] for own in trace.ranks.values())
    return not all(summaries.all_same(first.after, other.after) for other in others)


def whole_job(trace: Trace) -> Trace:
    """One rank's weights, optimizer and gradients, which stand for all."""
    return dataclasses.replace(trace, ranks={0: _WholeJob(trace.updates)}, fetches=[])  # type: ignore[dict-item]


class _WholeJob(Sequence[Update]):
    def __init__(self, updates: Sequence[Update]) -> None:
        self._updates = updates

    def __len__(self) -> int:
        return len(self._updates)

    @overload
    def __getitem__(self, index: int) -> Update: ...
    @overload
    def __getitem__(self, index: slice) -> list[Update]: ...
    def __getitem__(self, index: int | slice) -> Update | list[Update]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        return replace(self._updates[index], calls=[], losses=[], batch=None, rng={}, buffers={}, copies={})
