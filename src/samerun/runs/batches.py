"""Facts about the batch that a step trains on: whether it differs, and where the other one comes from."""

from collections.abc import Iterator
from typing import NamedTuple

from samerun.runs import streams
from samerun.runs.differences import Difference, Kind, between
from samerun.runs.pairs import UpdatePair
from samerun.traces import summaries
from samerun.traces.records import Fetch, Summaries, Update


class Origin(NamedTuple):
    """A place in the reference run."""

    rank: int
    at: int


def mismatch(pair: UpdatePair, tolerance: float, *, exact: bool) -> list[Difference]:
    """The inputs of the first call in which any differ, or else what the loader delivered.

    Unless the runs are `exact` so far, inputs that the model computed may rightly differ, and are avoided.
    """
    runs = pair.runs
    delivered = [summaries.numbered(update.batch.content) for update in (pair.a, pair.b) if update.batch]
    calls = pair.calls
    if not exact:
        calls = [] if len(delivered) == 2 else calls[:1]
    for x, y in calls:
        carried = [] if pair.is_first and exact else carried_inputs(pair, x.inputs)
        a = {name: summary for name, summary in x.inputs.items() if name not in carried}
        gap, outputs = summaries.distance(a, y.inputs), pair.output_distance(x, y)
        # A few samples may miss a difference that the digest sees.
        by_digest = exact and (runs.repeats or (outputs > tolerance and not gap)) and pair.calls[0][0] is x
        if x.module == y.module and (gap > tolerance or by_digest) and (names := summaries.differing(a, y.inputs)):
            return between(Kind.INPUTS, pair, names, a, y.inputs)
        if outputs > tolerance:
            break
    noise = 0 if runs.repeats else runs.tolerance
    if len(delivered) < 2 or (pair.losses[0] and pair.loss_distance <= noise):
        return []
    if noise and summaries.distance(*delivered) <= noise:
        return []
    return between(Kind.INPUTS, pair, summaries.differing(*delivered), *delivered)


def carried_inputs(pair: UpdatePair, inputs: Summaries) -> list[str]:
    """Those that the step before computed, such as a recurrent state."""
    calls = pair.timeline[pair.index - 1].calls if pair.index else []
    outputs = {summaries.digest(summary) for call in calls for summary in call.outputs.values()}
    return [name for name, summary in inputs.items() if summaries.digest(summary) in outputs]


def fetch_of(pair: UpdatePair, side: int, update: Update, inputs: Summaries) -> Fetch | None:
    """The fetch that loaded these inputs. Fetches run ahead of steps, so they are matched by content."""
    tensors = [*inputs.values(), *(update.batch.content if update.batch else ())]
    loaded = pair.runs.loaded[side]
    return next((loaded[digest] for digest in map(summaries.digest, tensors) if digest in loaded), None)


class OtherBatch:
    """What is known of the two batches of an `INPUTS` difference."""

    def __init__(self, found: Difference) -> None:
        self.found, self.pair = found, found.pair
        pair, a, b = found.pair, dict(found.a), dict(found.b)
        given = [summary for call in pair.a.calls[:1] for summary in call.inputs.values()]
        given += pair.a.batch.content if pair.a.batch else []
        self.is_computed = set(map(summaries.digest, given)).isdisjoint(map(summaries.digest, a.values()))
        """True if it goes into a later call and came from no loader, so that the step itself may have made it."""
        self.a = None if self.is_computed else fetch_of(pair, 0, pair.a, a)
        self.b = None if self.is_computed else fetch_of(pair, 1, pair.b, b)
        self.ids = (self.a.indices, self.b.indices) if self.a and self.b else (None, None)
        self.same_samples = self.ids[0] is not None and self.ids[0] == self.ids[1]
        self.source = None if self.same_samples else min(self._sources(), key=self._remoteness, default=None)
        """Where the reference had the other run's batch."""
        self.is_carried = pair.is_first and carried_inputs(pair, a) == found.names

    def loader_streams(self) -> list[str]:
        """Those that were in another state while the same samples were loaded."""
        if not self.a or not self.b or self.source or not (self.same_samples or self.ids[0] is None):
            return []
        return [stream for stream, state in self.a.drew.items() if self.b.drew.get(stream, state) != state]

    def is_only_one(self) -> bool:
        """True if this is the restart's first step, and the next one has the right batch."""
        following = self.pair.runs.pair(self.pair.rank, self.pair.index + 1)
        if not self.pair.is_first or not following or self.is_computed or not following.calls:
            return False
        x, y = following.calls[0]
        return self.is_carried or (bool(x.inputs) and summaries.all_same(x.inputs, y.inputs) and not self.a)

    def seeds(self, stream: str) -> bool:
        """True if a stream differs only because the job seeds it from its place in the data."""
        pair, source = self.pair, self.source
        if source is None or (source.at == 0 and pair.runs.offset):
            return False
        there = streams.at_start(pair.runs.a[source.rank][source.at])
        return there.get(stream) == streams.at_start(pair.b).get(stream)

    def _sources(self) -> Iterator[Origin]:
        names = self.found.names
        wanted = [summaries.digest(self.found.b[name]) for name in names]
        for rank, updates in self.pair.runs.a.items():
            for index, update in enumerate(updates):
                delivered = summaries.numbered(update.batch.content if update.batch else ())
                for inputs in [*(call.inputs for call in update.calls), delivered]:
                    if self.ids[1] is not None:
                        found = getattr(fetch_of(self.pair, 0, update, inputs), "indices", None) == self.ids[1]
                    else:
                        found = [summaries.digest(inputs.get(name, "")) for name in names] == wanted
                    if found:
                        yield Origin(rank, index)

    def _remoteness(self, source: Origin) -> tuple[bool, int]:
        return source.rank != self.pair.rank, abs(source.at - self.pair.index)
