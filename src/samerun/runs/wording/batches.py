"""Which batch a step trains on instead of the right one."""

import bisect
from collections.abc import Sequence

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs.batches import OtherBatch, fetch_of
from samerun.runs.differences import Difference
from samerun.runs.pairs import UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Update

_POSITION = "Save the number of batches used in this epoch, and skip that many after loading."
_EPOCH = "Save the epoch, and shuffle by it after loading: sampler.set_epoch(epoch), or a seed made from it."
_ORDER = "Make each epoch's order follow from the seed and the epoch alone, or save the order and the place in it."
_STEP = "Save the count of finished steps and batches after the update, and go on with the next one."


def other_batch(found: Difference) -> Finding:
    pair, batch = found.pair, OtherBatch(found)
    if batch.is_carried:
        message = f"At step {pair.step}, input `{found.names[0]}` differs: it comes from the step before."
        return pair.finding(message, fix="Save the state that one step hands to the next.")
    if batch.is_only_one():
        what, fix = "a wrong first batch, and then on the right ones", "Save the batch that was fetched early."
    else:
        what, fix = _describe(batch)
    opening = "After the restart, step" if pair.runs.restart else f"In {pair.runs.names[1]}, step"
    return pair.finding(f"{opening} {pair.step} trains on {what}.", fix=fix)


def _describe(batch: OtherBatch) -> tuple[str, str]:
    pair, source, starts = batch.pair, batch.source, batch.pair.runs.epochs or [0]
    if batch.same_samples:
        fix = "Save whatever the dataset or the preprocessing keeps, such as an epoch or running statistics."
        return "the same samples, but with other contents", fix
    if source is None:
        if (gap := summaries.distance(dict(batch.found.a), dict(batch.found.b))) < 0.3:
            fix = "Save whatever the preprocessing keeps, such as running statistics or a schedule."
            return f"nearly the same batch: its values differ by about {gap:.2g} of their size", fix
        return f"a batch that {pair.runs.names[0]} never had: the order is another{_repeats(batch)}", _ORDER
    theirs = f"the batch of step {pair.runs.steps[source.at]}"
    if source.rank != pair.rank:
        return f"{theirs} of rank {source.rank}", "Each rank has its own place in the data: save it for every rank."
    if not pair.runs.restart:
        return theirs, ""
    epoch, there = (bisect.bisect(starts, index) - 1 for index in (pair.index, source.at))
    if there < epoch and source.at - starts[there] == pair.index - starts[epoch] and there == 0:
        return f"{theirs}: the sampler began again at epoch 0", _EPOCH
    if source.at == 0:
        return f"{theirs}: the data began again", _POSITION if epoch == 0 else f"{_EPOCH} {_POSITION}"
    if source.at == starts[epoch] and pair.index - source.at > 0:
        return f"{theirs}: the epoch began again", _POSITION
    if there != epoch and source.at - starts[there] == pair.index - starts[epoch]:
        return f"{theirs}: epoch {there}'s order is used in epoch {epoch}", _EPOCH
    if source.at in starts and there == epoch + 1:
        return f"{theirs}: the rest of the epoch is skipped", _POSITION
    if not (shift := pair.runs.steps[source.at] - pair.step):
        return "this step's batches, but shifted against each other", _STEP
    return f"{theirs}: the data is {words.count(abs(shift), 'step')} {'ahead' if shift > 0 else 'behind'}", _STEP


def _repeats(batch: OtherBatch) -> str:
    """How many samples the epoch now has twice, and how many not at all."""
    pair, starts = batch.pair, batch.pair.runs.epochs
    if batch.ids[0] is None or not starts or not pair.runs.restart:
        return ""
    epoch = bisect.bisect(starts, pair.index)
    end = starts[epoch] if epoch < len(starts) else len(pair.timeline)
    rest = [at for at in [pair, *pair.later()] if at.index < end]
    used = _samples(pair, 0, pair.timeline[starts[epoch - 1] : pair.index])
    due, got = _samples(pair, 0, [at.a for at in rest]), _samples(pair, 1, [at.b for at in rest])
    twice = len(used & got)
    return f", so this epoch has {words.count(twice, 'sample')} twice and misses {len(due - got)}" if twice else ""


def _samples(pair: UpdatePair, side: int, updates: Sequence[Update]) -> set[int]:
    fetches = [fetch_of(pair, side, update, call.inputs) for update in updates for call in update.calls]
    return {index for fetch in fetches if fetch for index in fetch.indices or ()}
