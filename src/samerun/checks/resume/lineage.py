"""The run that is killed and restarted, as one sequence of updates, and where a restart joins it."""

from dataclasses import dataclass

from msgspec.structs import replace

from samerun.checks.resume.saves import Layout, Save, family
from samerun.compare.traces import marks, randomness
from samerun.compare.traces.records import Loaded, Update
from samerun.compare.traces.trace import Ranks, Trace


@dataclass
class Lineage:
    """What the killed processes computed. `drift` is how far rounding had taken them from the straight run."""

    ranks: Ranks
    fetches: list[Loaded]
    saves: list[Save]
    background: bool
    drift: float | None = None

    def __len__(self) -> int:
        return min(map(len, self.ranks.values()))

    def join(self, restart: Trace, offset: int, saves: list[Save]) -> None:
        """Go on with a restart that was killed in its turn."""
        for rank, updates in self.ranks.items():
            updates[offset:] = [_renumbered(update, offset) for update in restart.ranks[rank]]
        self.fetches += restart.fetches
        self.saves += [Save(save.update + offset, save.main, save.files, save.pending) for save in saves]

    def reference(self, straight: Trace) -> Ranks:
        """Its own updates as far as they go, then the straight run's."""
        return {rank: own + self._next(own, straight.ranks[rank][len(own) :]) for rank, own in self.ranks.items()}

    def _next(self, own: list[Update], rest: list[Update]) -> list[Update]:
        """A process that stopped in or after a save left only the state after its last update."""
        if not rest:
            return []
        last = next((update for update in reversed(own) if update.optimizer == rest[0].optimizer), None)
        state = last.state_after if last and last.state_after else rest[0].state
        if self.drift is None:
            return [replace(rest[0], state=state), *rest[1:]]
        # The straight run's tensors have drifted from ours, so only what our own updates left can be compared.
        untouched = len(own) > 1 and not marks.differing(own[-2].after, own[-1].weights)
        calls = [replace(call, buffers=marks.only(own[-1].buffers, call.buffers)) for call in rest[0].calls[:1]]
        first = replace(
            rest[0],
            weights=own[-1].after if untouched else {},
            state=last.state_after if last else {},
            calls=calls + [replace(call, buffers={}) for call in rest[0].calls[1:]],
            copies={},
            buffers={},
            settings={name: value for name, value in rest[0].settings.items() if name != "plateau.best"},
        )
        return [first, *rest[1:]]


def _renumbered(update: Update, offset: int) -> Update:
    batch = update.batch and replace(update.batch, opened=update.batch.opened + offset)
    return replace(update, number=update.number + offset, batch=batch)


@dataclass
class Joint:
    """Where a restart goes on from: after update `offset`."""

    offset: int
    evidence: str
    scratch: bool = False


def locate(
    lineage: Lineage, reference: list[Update], restart: Trace, layout: Layout, *, ended: bool, torn: bool
) -> Joint:
    """By the file that it read, if that tells; else by the state that it holds. `ended` says that it ran to its end."""
    first, saves = restart.updates[0], lineage.saves
    newest = saves[-1].update if saves else 0
    remaining = len(restart.updates) if ended else None

    def votes(offset: int) -> float:
        weights, state, inputs, settings, streams = _matches(reference[offset], first)
        return weights + state + inputs + (settings + streams) / 2 + 1.1 * (remaining == len(reference) - offset)

    def whole(offset: int) -> bool:
        return all(_matches(reference[offset], first)[:3])

    if newest and all(_matches(reference[0], first)[:4]) and (remaining or len(reference)) >= len(reference):
        return Joint(0, "it begins as the first run did", scratch=True)
    read = [save for save in saves if any(name in save.files for name in restart.reads)]
    named = [save for save in read if any(n in save.files and family(n) == layout.main for n in restart.reads)]
    expected = (named or saves or [Save(0, "")])[-1].update
    candidates = range(1 if newest else 0, min(len(lineage), len(reference) - 1) + 1)
    if not lineage.background:
        # A save's place is known, so another counts only if all the state is from there, or if this one may be torn.
        fallback = [save.update for save in saves[-2:]] if torn else []
        candidates = [offset for offset in candidates if offset in (expected, *fallback) or whole(offset)]  # type: ignore[assignment]
    offset = max(candidates, key=lambda other: (votes(other), other == expected, other), default=expected)
    files = [name for save in read if save.update == offset for name in restart.reads if name in save.files]
    if files or (lineage.background and read):
        return Joint(offset, f"it read {(files or restart.reads)[0]}")
    return Joint(offset, "its state is from there" if whole(offset) else "that is the newest checkpoint")


def _matches(a: Update, b: Update) -> tuple[bool, bool, bool, bool, bool]:
    """Of the trained weights, the optimizer's state, the batch, the hyperparameters and torch's generator."""
    if a.calls and b.calls:
        inputs = marks.all_same(a.calls[-1].inputs, b.calls[-1].inputs) or marks.all_same(
            a.calls[0].inputs, b.calls[0].inputs
        )
    else:
        inputs = not (a.batch and b.batch) or a.batch.content == b.batch.content
    trained = marks.only(a.weights, a.after)
    return (
        bool(trained) and not marks.differing(trained, b.weights),
        a.state.keys() <= b.state.keys() and bool(a.state) == bool(b.state) and not marks.differing(a.state, b.state),
        inputs,
        all(b.settings.get(name, value) == value for name, value in a.settings.items()),
        randomness.at_start(a).get("torch") == randomness.at_start(b).get("torch"),
    )
