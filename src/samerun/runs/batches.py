"""The batch that a step trains on: whether it differs, where it comes from, and whether a generator is to blame."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs import randomness
from samerun.runs.pairs import Pair
from samerun.traces import summaries
from samerun.traces.records import Fetch, Summaries, Update

_POSITION = "Save the number of batches used in this epoch, and skip that many after loading."
_EPOCH = "Save the epoch, and shuffle by it after loading: sampler.set_epoch(epoch), or a seed made from it."
_ORDER = "Make each epoch's order follow from the seed and the epoch alone, or save the order and the place in it."
_STEP = "Save the count of finished steps and batches after the update, and go on with the next one."
_IN_LOADER = (
    "Seed each sample's augmentation from the seed, the epoch and its index. A worker's generators are not saved, and "
    "skipping batches does not replay their draws."
)


class Source(NamedTuple):
    """A place in the reference run."""

    rank: int
    at: int


class Mismatch(NamedTuple):
    """The inputs of the first call in which any differ, or what the loader delivered."""

    a: Summaries
    b: Summaries


def mismatch(pair: Pair, tolerance: float, *, exact: bool) -> Mismatch | None:
    """Unless the runs are `exact` so far, inputs that the model computed may rightly differ, and are avoided."""
    delivered = [summaries.numbered(update.batch.content) for update in (pair.a, pair.b) if update.batch]
    for x, y in pair.calls if exact else pair.calls[: len(delivered) < 2]:
        a, b = _given(pair.timeline, pair.index, x.inputs), y.inputs
        gap, outputs = summaries.distance(a, b), pair.output_distance(x, y)
        hidden = exact and (pair.runs.repeats or (outputs > tolerance and not gap)) and pair.calls[0][0] is x
        if x.module == y.module and (gap > tolerance or (hidden and summaries.differing(a, b))):
            return Mismatch(a, summaries.only(b, a))
        if outputs > tolerance:
            break
    has_effect = not pair.losses[0] or pair.loss_distance > (pair.runs.tolerance if not pair.runs.repeats else 0)
    if len(delivered) == 2 and has_effect and not summaries.all_same(*delivered):
        noise = not pair.runs.repeats and summaries.distance(*delivered) <= pair.runs.tolerance
        return None if noise else Mismatch(*delivered)
    return None


def _given(timeline: list[Update], index: int, inputs: Summaries) -> Summaries:
    """Less what the step before computed, such as a recurrent state."""
    computed = carried_inputs(timeline, index, inputs)
    return {name: summary for name, summary in inputs.items() if name not in computed}


def carried_inputs(timeline: list[Update], index: int, inputs: Summaries) -> list[str]:
    outputs = {summaries.digest(summary) for call in timeline[index - 1].calls for summary in call.outputs.values()}
    return [name for name, summary in inputs.items() if index and summaries.digest(summary) in outputs]


class Batches:
    """Explains one mismatch."""

    def __init__(self, pair: Pair, found: Mismatch) -> None:
        self._pair, self._found = pair, found
        self._a, self._b = self._fetch(0, pair.a, found.a), self._fetch(1, pair.b, found.b)
        self._ids = (self._a.indices, self._b.indices) if self._a and self._b else (None, None)
        self.same_samples = self._ids[0] is not None and self._ids[0] == self._ids[1]
        self.source = None if self.same_samples else min(self._sources(), key=self._nearness, default=None)

    def finding(self) -> Finding:
        pair, a, b = self._pair, self._a, self._b
        if a and b and self.source is None and (self.same_samples or self._ids[0] is None):
            for stream, state in a.drew.items():
                if b.drew.get(stream, state) != state:
                    return self._in_loader(stream)
        differing = randomness.differing_streams(pair)
        drawn = [stream for stream in differing if randomness.drawn_for_batch(pair, stream)]
        for stream in drawn:
            if self._is_to_blame(stream):
                effect = "the same samples are changed differently" if self.same_samples else "another batch is drawn"
                return randomness.finding(pair, stream, effect)
        for stream in filter(self._is_drawn_ahead, differing):
            return randomness.finding(pair, stream, "another batch is drawn")
        what, fix = self._describe()
        if private := [stream for stream in drawn if not randomness.is_global(stream)]:
            what += f"; {randomness.label(private[0])} is in another state"
            fix = f"Save that generator's state as of the epoch's start. {_POSITION if self.source is None else fix}"
        opening = "After the restart, step" if pair.runs.restart else f"In {pair.runs.names[1]}, step"
        return pair.finding("data", f"{opening} {pair.step} trains on {what}.", fix=fix)

    def explains(self, stream: str) -> bool:
        """Whether a stream differs only because the job seeds it from its place in the data."""
        pair, source = self._pair, self.source
        if source is None or (source.at == 0 and len(pair.runs.b[pair.rank]) < len(pair.timeline)):
            return False
        there = randomness.at_start(pair.runs.a[source.rank][source.at])
        return there.get(stream) == randomness.at_start(pair.b).get(stream)

    def _is_to_blame(self, stream: str) -> bool:
        pair = self._pair
        if not pair.runs.restart and (self.same_samples or self._ids[0] is None):
            return True
        if self._ids[0] is not None and not self.same_samples:
            # Other samples. A global generator picks them only when an epoch is shuffled.
            shuffles = stream != "torch" or (pair.a.batch is not None and pair.a.batch.shuffled_by_torch)
            starts = all(u.batch and u.batch.opened == u.number for u in (pair.a, pair.b))
            misplaced = self.source is not None and randomness.restored(pair, stream) is not None
            used = self._a is not None and stream in self._a.drew and stream != "torch"
            return randomness.is_global(stream) and shuffles and starts and not misplaced and not used
        if self.explains(stream) or (self.source and randomness.restored(pair, stream)):
            return False
        if randomness.drawn_every_step(pair, stream):
            return True
        mid_epoch = bool(pair.runs.epochs) and pair.index not in pair.runs.epochs
        return randomness.is_global(stream) and self.source is None and not mid_epoch

    def _is_drawn_ahead(self, stream: str) -> bool:
        """A job that draws its next batch during a step has one more right batch after the stream goes wrong."""
        pair, runs = self._pair, self._pair.runs
        if self._a or not randomness.drawn_within(pair, stream) or (self.source and not self.explains(stream)):
            return False
        so_far = filter(None, (runs.pair(pair.rank, index) for index in range(runs.offset, pair.index)))
        onset = next((at for at in so_far if stream in randomness.differing_streams(at)), pair)
        return pair.step <= onset.step + 1 and any(summaries.all_same(x.inputs, y.inputs) for x, y in onset.calls[:1])

    def _in_loader(self, stream: str) -> Finding:
        pair = self._pair
        if stream in randomness.differing_streams(pair) and any(fetch == self._a for fetch in pair.a.fetches):
            return randomness.finding(pair, stream, "the dataset changes the same samples differently")
        keys = [stream.removeprefix("var ")]
        message = f"At step {pair.step}, the loader changes its samples differently: {randomness.label(stream)} is in "
        return pair.finding("rng", f"{message}another state while they are loaded.", keys=keys, fix=_IN_LOADER)

    def _fetch(self, side: int, update: Update, inputs: Summaries) -> Fetch | None:
        """Fetches run ahead of steps, so they are matched by content."""
        tensors = [*inputs.values(), *(update.batch.content if update.batch else ())]
        loaded = self._pair.runs.loaded[side]
        return next((loaded[digest] for digest in map(summaries.digest, tensors) if digest in loaded), None)

    def _sources(self) -> Iterator[Source]:
        names = summaries.differing(*self._found)
        wanted = [summaries.digest(self._found.b[name]) for name in names]
        for rank, updates in self._pair.runs.a.items():
            for index, update in enumerate(updates):
                delivered = summaries.numbered(update.batch.content if update.batch else ())
                for inputs in [call.inputs for call in update.calls] + [delivered] * (
                    self._ids[1] is None or not update.calls
                ):
                    if self._ids[1] is not None:
                        found = getattr(self._fetch(0, update, inputs), "indices", None) == self._ids[1]
                    else:
                        found = [summaries.digest(inputs.get(name, "")) for name in names] == wanted
                    if found and names:
                        yield Source(rank, index)

    def _nearness(self, source: Source) -> tuple[bool, int]:
        return source.rank != self._pair.rank, abs(source.at - self._pair.index)

    def _describe(self) -> tuple[str, str]:
        pair, source, starts = self._pair, self.source, self._pair.runs.epochs or [0]
        if self.same_samples:
            fix = "Save whatever the dataset or the preprocessing keeps, such as an epoch or running statistics."
            return "the same samples, but with other contents", fix
        if source is None:
            if (gap := summaries.distance(*self._found)) < 0.3:
                fix = "Save whatever the preprocessing keeps, such as running statistics or a schedule."
                return f"nearly the same batch: its values differ by about {gap:.2g} of their size", fix
            return f"a batch that {pair.runs.names[0]} never had: the order is another{self._repeats()}", _ORDER
        batch = f"the batch of step {pair.runs.steps[source.at]}"
        if source.rank != pair.rank:
            return f"{batch} of rank {source.rank}", "Each rank has its own place in the data: save it for every rank."
        if not pair.runs.restart:
            return batch, ""
        epoch, there = (bisect.bisect(starts, index) - 1 for index in (pair.index, source.at))
        if there < epoch and source.at - starts[there] == pair.index - starts[epoch] and there == 0:
            return f"{batch}: the sampler began again at epoch 0", _EPOCH
        if source.at == 0:
            return f"{batch}: the data began again", _POSITION if epoch == 0 else f"{_EPOCH} {_POSITION}"
        if source.at == starts[epoch] and pair.index - source.at > 0:
            return f"{batch}: the epoch began again", _POSITION
        if there != epoch and source.at - starts[there] == pair.index - starts[epoch]:
            return f"{batch}: epoch {there}'s order is used in epoch {epoch}", _EPOCH
        if source.at in starts and there == epoch + 1:
            return f"{batch}: the rest of the epoch is skipped", _POSITION
        if not (shift := pair.runs.steps[source.at] - pair.step):
            return "this step's batches, but shifted against each other", _STEP
        return f"{batch}: the data is {words.count(abs(shift), 'step')} {'ahead' if shift > 0 else 'behind'}", _STEP

    def _repeats(self) -> str:
        """How many samples the epoch now has twice, and how many not at all."""
        pair, starts = self._pair, self._pair.runs.epochs
        if self._ids[0] is None or not starts or not pair.runs.restart:
            return ""
        epoch = bisect.bisect(starts, pair.index)
        end = starts[epoch] if epoch < len(starts) else len(pair.timeline)
        rest = [at for at in [pair, *pair.later()] if at.index < end]
        used = self._samples(0, pair.timeline[starts[epoch - 1] : pair.index])
        due, got = self._samples(0, [at.a for at in rest]), self._samples(1, [at.b for at in rest])
        twice = len(used & got)
        return f", so this epoch has {words.count(twice, 'sample')} twice and misses {len(due - got)}" if twice else ""

    def _samples(self, side: int, updates: list[Update]) -> set[int]:
        fetches = [self._fetch(side, update, call.inputs) for update in updates for call in update.calls]
        return {index for fetch in fetches if fetch for index in fetch.indices or ()}
