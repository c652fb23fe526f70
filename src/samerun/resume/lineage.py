"""The run that is killed and restarted, as one sequence of updates, and where a restart joins it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from samerun.resume.saves import CheckpointFiles, Save
from samerun.runs import streams
from samerun.runs.naming import aligned
from samerun.runs.pairs import EXACT_TOLERANCE
from samerun.traces import summaries
from samerun.traces.reader import Ranks, Trace
from samerun.traces.records import Fetch, Summaries, Update


@dataclass
class Lineage:
    """What the killed processes computed and wrote."""

    ranks: dict[int, list[Update]]
    fetches: list[Fetch]
    written: list[Save]
    background: bool
    drift: float | None = None
    """How far rounding had taken them from the straight run."""

    def __len__(self) -> int:
        return min(map(len, self.ranks.values()))

    @property
    def saves(self) -> list[Save]:
        return [save for save in self.written if save.main]

    def written_since(self, update: int) -> set[str]:
        return {name for save in self.written if save.update >= update for name in save.files}

    def join(self, restart: Trace, offset: int, written: list[Save]) -> None:
        """Go on with a restart that was killed in its turn."""
        for rank, updates in self.ranks.items():
            updates[offset:] = [_renumbered(update, offset) for update in restart.ranks[rank]]
        self.fetches += restart.fetches
        self.written += [Save(save.update + offset, save.main, save.files, save.pending) for save in written]

    def reference(self, straight: Trace) -> Ranks:
        """Its own updates as far as they go, then the straight run's."""
        return {rank: own + self._next(own, straight.ranks[rank][len(own) :]) for rank, own in self.ranks.items()}

    def _next(self, own: list[Update], rest: list[Update]) -> list[Update]:
        """The straight run's `rest`, with each optimizer's first state replaced by what our last update left."""
        latest = {update.optimizer: update for update in own}
        following = list(rest)
        for place, update in enumerate(rest[: len(latest)]):
            if last := latest.pop(update.optimizer, None):
                # Between the two, the job may have reset the optimizer or made a new one.
                kept = (
                    bool(update.state) if self.drift is not None else summaries.all_same(last.state_after, update.state)
                )
                following[place] = replace(update, state=(kept and last.state_after) or update.state)
                if self.drift is not None:
                    following[place] = _as_left(following[place], own, last)
        return following


def _as_left(drifted: Update, own: list[Update], last: Update) -> Update:
    """The straight run's tensors have drifted from ours, so only what our own updates left can be compared."""
    untouched = len(own) > 1 and not summaries.differing(own[-2].after, own[-1].weights)
    calls = [replace(call, buffers={}) for call in drifted.calls]
    if calls:
        calls[0].buffers = summaries.only(own[-1].buffers, drifted.calls[0].buffers)
    settings = {name: value for name, value in drifted.settings.items() if not name.startswith("plateau.")}
    weights, state = last.after if untouched else {}, drifted.state
    return replace(drifted, weights=weights, state=state, calls=calls, copies={}, buffers={}, settings=settings)


def _renumbered(update: Update, offset: int) -> Update:
    batch = update.batch and replace(update.batch, opened=update.batch.opened + offset)
    return replace(update, number=update.number + offset, batch=batch)


class ResumePoint(NamedTuple):
    """Where a restart goes on from: after update `offset`."""

    offset: int
    evidence: str
    read: bool = False
    """Whether it read a file that was last written there."""


class _Likeness(NamedTuple):
    weights: bool
    state: bool
    inputs: bool
    settings: bool
    stream: bool

    @property
    def is_whole(self) -> bool:
        return self.weights and self.state and self.inputs


def find_resume_point(
    lineage: Lineage, reference: Sequence[Update], restart: Trace, layout: CheckpointFiles, *, ended: bool, torn: bool
) -> ResumePoint:
    """Where the restart goes on from, by the file that it read or else by its state. `ended`: it ran to its end."""
    first, saves = restart.updates[0], lineage.saves
    remaining = len(restart.updates) if ended else None

    def votes(offset: int) -> float:
        alike = _likeness(reference[offset], first)
        has_right_length = remaining == len(reference) - offset
        strong, weak = alike.weights + alike.state + alike.inputs, alike.settings + alike.stream
        return strong + weak / 2 + 1.1 * has_right_length

    def whole(offset: int) -> bool:
        return _likeness(reference[offset], first).is_whole

    at_start = _likeness(reference[0], first)
    if at_start.is_whole and at_start.settings and (remaining is None or remaining >= len(reference)):
        return ResumePoint(0, "it begins as the first run did")
    named = [s for s in saves if any(name in s.files and layout.is_main(name) for name in restart.reads)]
    expected = (named or saves or [Save(0, "")])[-1].update
    candidates = list(range(1 if expected else 0, min(len(lineage), len(reference) - 1) + 1))
    if not lineage.background:
        # A save's place is known, so another counts only if all the state is from there, or if this one may be torn.
        likely = {expected, *(save.update for save in saves[-2:] if torn)}
        candidates = [offset for offset in candidates if offset in likely or whole(offset)]
    offset = max(candidates, key=lambda other: (votes(other), other == expected, other), default=expected)
    last_written = {name: save.update for save in lineage.written for name in save.files}
    if files := [name for name in restart.reads if last_written.get(name) == offset]:
        return ResumePoint(offset, f"it read {files[0]}", read=True)
    return ResumePoint(offset, "its state is from there" if whole(offset) else "that is the likeliest checkpoint")


def _likeness(a: Update, b: Update) -> _Likeness:
    b = aligned(a, b)
    if a.calls and b.calls:
        ends = [(a.calls[end].inputs, b.calls[end].inputs) for end in (0, -1) if a.calls[end].inputs]
        inputs = not ends or any(x.keys() == y.keys() and _is_alike(x, y) for x, y in ends)
    else:
        inputs = not (a.batch and b.batch) or a.batch.content == b.batch.content
    trained = summaries.only(a.weights, a.after)
    return _Likeness(
        weights=bool(trained) and not summaries.differing(trained, b.weights),
        state=a.state.keys() <= b.state.keys()
        and bool(a.state) == bool(b.state)
        and not summaries.differing(a.state, b.state),
        inputs=inputs,
        settings=all(b.settings.get(name, value) == value for name, value in a.settings.items()),
        stream=streams.at_start(a).get("torch") == streams.at_start(b).get("torch"),
    )


def _is_alike(a: Summaries, b: Summaries) -> bool:
    """The same, or apart by a rounding that shows."""
    return not summaries.differing(a, b) or 0 < summaries.distance(a, b) <= EXACT_TOLERANCE
