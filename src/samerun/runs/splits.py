"""Two runs that cut a step's batch up differently, over other ranks or micro-batches.

No call then has its counterpart, so only what belongs to the whole job is compared.
"""

import dataclasses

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

    def shared_part(update: Update) -> Update:
        return replace(update, calls=[], losses=[], batch=None, rng={}, buffers={}, copies={})

    return dataclasses.replace(trace, ranks={0: trace.ranks[0].changed_by(shared_part)}, fetches=[])
