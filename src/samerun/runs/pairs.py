"""Two runs laid side by side, and what the comparison knows of them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from samerun.core.report import Finding
from samerun.runs.inventory import Inventory
from samerun.runs.naming import aligned
from samerun.traces import summaries
from samerun.traces.reader import Ranks, epoch_starts, step_numbers
from samerun.traces.records import Call, Fetch, Summaries, Update

# How far rounding alone can move a step's results, relative to their size, from the same state.
NOISE_FLOOR = {"full": 3e-5, "tf32": 1e-3, "half": 1e-2}
EXACT_TOLERANCE = 1e-5


@dataclass(kw_only=True)
class RunPair:
    """`b`'s first update stands beside update `offset + 1` of `a`, the reference."""

    a: Ranks
    b: Ranks
    fetches: tuple[list[Fetch], list[Fetch]]
    names: tuple[str, str]
    tolerance: float
    ignored: Callable[[str], bool]
    restart: bool = False
    offset: int = 0
    repeats: bool = False
    """The job is known to repeat bit for bit, so any difference at all has a cause."""
    unseeded: frozenset[str] = frozenset()
    """Streams that differ even between straight runs."""
    handover: tuple[int, float] | None = None
    """From this index on, the reference comes from a run that had drifted this far from `b`'s predecessor."""
    pending: int = 0
    """Backward passes that the step had already made when the checkpoint was saved."""
    straight: Ranks = field(default_factory=dict)
    """A run other than the reference that was not interrupted either."""
    inventory: Inventory = field(default_factory=Inventory)

    @functools.cached_property
    def compared(self) -> range:
        """The indices in the reference of the updates that some rank has in both runs."""
        ends = [min(len(own), self.offset + len(self.b.get(rank, ()))) for rank, own in self.a.items()]
        return range(self.offset, max(ends))

    @functools.cached_property
    def first(self) -> Sequence[Update]:
        return self.a[min(self.a)]

    @functools.cached_property
    def steps(self) -> list[int]:
        return step_numbers(max(self.a.values(), key=len))

    @functools.cached_property
    def epochs(self) -> list[int]:
        return epoch_starts(self.first)

    @functools.cached_property
    def held(self) -> set[str]:
        """The weights that some optimizer updates."""
        return {name for updates in self.a.values() for update in updates for name in update.after}

    @functools.cached_property
    def loaded(self) -> tuple[dict[str, Fetch], ...]:
        return tuple(map(_by_digest, self.fetches))

    @property
    def end_alike(self) -> bool:
        """True if the last update that both runs have gives the same results, bit for bit."""
        return bool(self.compared) and all(pair.results_same for pair in self.pairs(self.compared[-1]))

    def pair(self, rank: int, index: int) -> "UpdatePair | None":
        a, b = self.a[rank], self.b.get(rank, [])
        if index >= len(a) or not 0 <= index - self.offset < len(b):
            return None
        x, y = a[index], aligned(a[index], b[index - self.offset])
        if self.restart and index == self.offset and (common := min(len(x.calls), len(y.calls))):
            # Either side may have made extra passes first, to validate or to accumulate.
            x, y = replace(x, calls=x.calls[-common:]), replace(y, calls=y.calls[-common:])
        return UpdatePair(self, rank, index, x, y)

    def pairs(self, index: int) -> "list[UpdatePair]":
        return [pair for rank in self.a if (pair := self.pair(rank, index))]


@dataclass
class UpdatePair:
    """One update of one rank, in both runs."""

    runs: RunPair
    rank: int
    index: int
    a: Update
    b: Update

    @property
    def step(self) -> int:
        return self.runs.steps[self.index]

    @property
    def is_first(self) -> bool:
        """Whether this update is in the first step after a restart."""
        return self.runs.restart and self.step == self.runs.steps[self.runs.offset]

    @property
    def is_optimizers_first(self) -> bool:
        """True for this optimizer's first update after a restart, which may come some steps later, as in a GAN."""
        earlier = (self.timeline[index].optimizer for index in range(self.runs.offset, self.index))
        return self.runs.restart and self.a.optimizer not in earlier

    @property
    def opening(self) -> "UpdatePair":
        """This rank's first update that both runs have."""
        return self.runs.pair(self.rank, self.runs.offset) or self

    @property
    def same_optimizer(self) -> bool:
        """True if both are of the same class, and hold the same weights."""
        a, b = self.a, self.b
        return a.optimizer.partition("(")[0] == b.optimizer.partition("(")[0] and a.after.keys() == b.after.keys()

    @property
    def other_accumulation(self) -> bool:
        """True if the gradients are sums over other backward passes."""
        a, b = self.a, self.b
        if a.backwards != b.backwards:
            return True
        known = a.carried is not None and b.carried is not None
        return known and bool(summaries.total_norm(a.carried or {})) != bool(summaries.total_norm(b.carried or {}))

    @property
    def timeline(self) -> Sequence[Update]:
        return self.runs.a[self.rank]

    @property
    def straight(self) -> Sequence[Update]:
        """This rank's updates in a run that was never restarted."""
        return self.runs.straight.get(self.rank, self.timeline)

    @property
    def in_straight_run(self) -> Update:
        """This update there, or the last one if that run was cut off sooner."""
        return self.straight[min(self.index, len(self.straight) - 1)]

    @property
    def calls(self) -> list[tuple[Call, Call]]:
        return list(zip(self.a.calls, self.b.calls, strict=False))

    @functools.cached_property
    def losses(self) -> tuple[Summaries, Summaries]:
        common = min(len(self.a.losses), len(self.b.losses))
        return summaries.numbered(self.a.losses[::-1][:common]), summaries.numbered(self.b.losses[::-1][:common])

    @functools.cached_property
    def loss_distance(self) -> float:
        """A loss near zero by cancellation is measured against those around it, and against the model's outputs."""
        if not summaries.differing(*self.losses):
            return 0.0
        around = [loss for update in self.timeline[max(self.index - 10, 0) : self.index + 10] for loss in update.losses]
        outputs = [summary for call in self.a.calls for summary in call.outputs.values()]
        return summaries.distance(
            *self.losses, floor=max(0.05 * summaries.typical(around), 0.01 * summaries.typical(outputs))
        )

    def output_distance(self, x: Call, y: Call) -> float:
        """How far apart two calls' outputs are. Scalars are terms of the loss, and count there."""
        tensors = {
            name: summary
            for name, summary in x.outputs.items()
            if not self.losses[0] or summaries.scalar(summary) is None
        }
        return summaries.distance(tensors, y.outputs)

    @functools.cached_property
    def forward_distance(self) -> float:
        return max([self.loss_distance, *(self.output_distance(x, y) for x, y in self.calls)])

    @functools.cached_property
    def gradient_distance(self) -> float:
        return summaries.distance(self.a.gradients, self.b.gradients)

    @functools.cached_property
    def forward_same(self) -> bool:
        return not summaries.differing(*self.losses) and all(
            summaries.all_same(x.outputs, y.outputs) for x, y in self.calls
        )

    @functools.cached_property
    def results_same(self) -> bool:
        a, b = self.a, self.b
        return (
            self.forward_same and summaries.all_same(a.gradients, b.gradients) and summaries.all_same(a.after, b.after)
        )

    def later(self) -> "Iterator[UpdatePair]":
        index = self.index + 1
        while pair := self.runs.pair(self.rank, index):
            yield pair
            index += 1

    def finding(
        self, message: str, *, keys: Sequence[str] = (), fix: str | None = None, fate: str | None = None
    ) -> Finding:
        """A suspect then sets its own cause. A fix is about restarting, so two straight runs get none."""
        return Finding(
            cause="state",
            message=message,
            keys=keys,
            step=self.step,
            rank=self.rank if len(self.runs.a) > 1 else None,
            fix=fix if self.runs.restart else None,
            details={"fate": fate} if fate else {},
        )

    def versus(self, a: object, b: object) -> str:
        first, second = self.runs.names
        return f"{_shown(b)} in {second}, but {_shown(a)} in {first}"


def _shown(value: object) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _by_digest(fetches: list[Fetch]) -> dict[str, Fetch]:
    """Each fetch by the digests of its tensors, less those that other samples gave too, such as a mask of ones."""
    found: dict[str, Fetch] = {}
    ambiguous = set()
    for fetch in fetches:
        for digest in map(summaries.digest, fetch.content):
            if found.setdefault(digest, fetch).indices != fetch.indices:
                ambiguous.add(digest)
    return {digest: fetch for digest, fetch in found.items() if digest not in ambiguous}
